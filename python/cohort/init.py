"""`cohort init`: writes a small project that trains as it is."""

import shlex
import sys
from pathlib import Path

from cohort.errors import InputError

PACKAGE = Path(__file__).parent
STARTER = ["run.yaml", "rewards.py", "train.csv", "eval.csv"]
EXAMPLES = [
    "configs/*.yaml",
    "docs/**/*.*",
    "examples/*.*",
    "include/cohort/*.h",
    "scripts/slurm.sbatch",
]


def files_to_copy(with_examples: bool) -> dict[Path, Path]:
    """Maps each name in the project to its source."""
    files = {Path(name): PACKAGE / "starter" / name for name in STARTER}
    # pip puts the examples into the package. In a checkout they lie at the top.
    top = PACKAGE if (PACKAGE / "configs").exists() else PACKAGE.parent.parent
    for pattern in EXAMPLES if with_examples else []:
        files |= {source.relative_to(top): source for source in sorted(top.glob(pattern))}
    return files


def write_project(folder: Path, with_examples: bool) -> None:
    """Adds what is missing, and replaces nothing."""
    files = files_to_copy(with_examples)
    present = [name for name in files if (folder / name).exists() or (folder / name).is_symlink()]
    if with_examples and Path("run.yaml") in present:  # a project that wants only the examples
        present = [*present, *map(Path, STARTER)]
    elif clashes := [name for name in present if str(name) in STARTER]:
        raise InputError(f"{folder / clashes[0]} exists already. Name another folder.")
    written = [name for name in files if name not in present]
    for name in written:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(files[name].read_bytes())
    tops = dict.fromkeys(name.parts[0] + "/" * (len(name.parts) > 1) for name in written)
    config = shlex.quote(str(folder / "run.yaml"))
    print(f"Wrote {', '.join(tops) or 'nothing new'} in {folder}. Next:")
    print(f"  cohort check {config}\n  cohort train {config}")


if __name__ == "__main__":
    try:
        write_project(Path(sys.argv[1]), "--examples" in sys.argv[2:])
    except InputError as error:
        print(f"cohort: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"cohort: Could not write {error.filename} ({error.strerror}).", file=sys.stderr)
        sys.exit(2)
