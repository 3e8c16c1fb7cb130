"""The processes that run users' code: reward processes, and the script that started the run.

In the text worker, `pool` finds a `process` for each of the `jobs`, and awaits its `results`. At
the other end a `server` runs the job: a `reward`, perhaps a `native` one, a call for `episodes`,
the `loss`, or an exchange of `states`. A reward process is a `child`, whose `output` the pool
passes on. The script is in cohort.api.

A child may run another interpreter, so whatever it imports must work on Python 3.9.
"""
