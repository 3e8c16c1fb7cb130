"""Writes the report.html of the run folder that it is given."""

import sys
from pathlib import Path

from cohort.comparing import page
from cohort.comparing.bands import PLOTTED
from cohort.comparing.comparison import Options, compare
from cohort.comparing.files import replace_file
from cohort.comparing.groups import group_runs
from cohort.comparing.readers import read_cohort
from cohort.errors import InputError
from cohort.lifetime import leave_signals_to_the_supervisor


def write_report(folder: Path) -> None:
    groups = group_runs([read_cohort(folder, PLOTTED)])
    try:
        comparison = compare(groups, Options())
    except InputError:
        comparison = None
    replace_file(folder / "report.html", page.render(groups, comparison))


if __name__ == "__main__":
    leave_signals_to_the_supervisor()
    try:
        write_report(Path(sys.argv[1]))
    except (InputError, OSError) as error:
        sys.exit(f"cohort: {error}")
