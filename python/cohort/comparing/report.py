"""A process that keeps the report.html of a run current, until the run ends."""

import contextlib
import sys
import time
from pathlib import Path

from cohort.comparing import page
from cohort.comparing.files import replace_file
from cohort.comparing.groups import group_runs
from cohort.comparing.panels import PANELS
from cohort.comparing.readers import read_cohort
from cohort.comparing.status import read_ending
from cohort.errors import InputError
from cohort.lifetime import leave_signals_to_the_supervisor

MIN_PAUSE_S = 2
MAX_SHARE_OF_A_CORE = 0.005


def write_report(folder: Path, is_live: bool) -> None:
    groups = group_runs([read_cohort(folder.resolve(), PANELS)])
    replace_file(folder / "report.html", page.render(groups, None, is_live))


def follow(folder: Path, end_mark: Path) -> None:
    """Writes the page when there are new metrics, but pauses in proportion to what that costs."""
    written_size, due = None, 0.0
    while read_ending(end_mark) is None:  # the supervisor bounds this wait: this dies with it
        with contextlib.suppress(InputError, OSError):  # the last attempt tells of a lasting error
            if time.monotonic() > due and written_size != (size := _size_of_metrics(folder)):
                began = time.process_time()
                written_size = size
                write_report(folder, is_live=True)
                cost = time.process_time() - began
                due = time.monotonic() + max(MIN_PAUSE_S, cost / MAX_SHARE_OF_A_CORE)
        time.sleep(0.2)
    write_report(folder, is_live=False)


def _size_of_metrics(folder: Path) -> int:
    return (folder / "metrics.jsonl").stat().st_size


if __name__ == "__main__":
    leave_signals_to_the_supervisor()
    try:
        follow(Path(sys.argv[1]), Path(sys.argv[2]))
    except (InputError, OSError) as error:
        sys.exit(f"cohort: {error}")
