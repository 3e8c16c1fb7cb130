"""The Python API, which wraps the `cohort` program.

The program forks, owns signals and needs its main thread, so it is not bound into the caller. The
`trainer` turns TRL's `config` into cohort's settings by `arguments`, writes the caller's objects to
the run's folder by `inputs`, and has `program` start the run. `callbacks` follows it,
`weights` takes its model, and `publishing` uploads that. `launch` makes one run of a script that is
started several times. `runs` is the API for cohort's own configs.
"""
