"""`cohort init`: writes a small project that trains as it is."""

import os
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


def examples() -> dict[Path, Path]:
    """Maps each example file's path in the new project to the file that it is copied from."""
    # pip puts the examples into the package. In a checkout they lie at the top.
    top = PACKAGE if (PACKAGE / "configs").exists() else PACKAGE.parent.parent
    return {file.relative_to(top): file for each in EXAMPLES for file in sorted(top.glob(each))}


def write_project(folder: Path, with_examples: bool) -> None:
    """Copies the starter files, and the examples if asked, into `folder`. Never overwrites a
    file."""
    wants_only_examples = with_examples and (folder / "run.yaml").exists()
    files = {Path(name): PACKAGE / "starter" / name for name in STARTER if not wants_only_examples}
    for name in files:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists already. Name another folder.")
    files |= examples() if with_examples else {}
    written = [name for name in files if not os.path.lexists(folder / name)]
    for name in written:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(files[name].read_bytes())
    tops = dict.fromkeys(name.parts[0] + "/" * (len(name.parts) > 1) for name in written)
    print(f"Wrote {', '.join(tops) or 'nothing new'}. Next:")
    if not folder.samefile("."):
        print(f"  cd {shlex.quote(str(folder))}")
    print("  cohort check run.yaml\n  cohort train run.yaml output=runs/first")


if __name__ == "__main__":
    try:
        write_project(Path(sys.argv[1]), "--examples" in sys.argv[2:])
    except InputError as error:
        print(f"cohort: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"cohort: Could not write {error.filename} ({error.strerror}).", file=sys.stderr)
        sys.exit(2)
