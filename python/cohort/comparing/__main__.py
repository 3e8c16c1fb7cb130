"""Compares the convergence of runs, offline. See docs/comparing-runs.md."""

import argparse
import dataclasses
import json
import math
import signal
import sys
from pathlib import Path
from typing import NoReturn

from cohort.comparing import page, terminal
from cohort.comparing.bands import AXES
from cohort.comparing.comparison import Comparison, Options, compare
from cohort.comparing.discovery import find_runs
from cohort.comparing.files import replace_file
from cohort.comparing.groups import Group, group_runs
from cohort.comparing.panels import PANELS
from cohort.comparing.verdict import FINGERPRINT_METRICS, WORSE
from cohort.errors import InputError, describe

MAX_RUNS = 10_000
FAILED, BAD_INPUT = 1, 2


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See cohort compare --help.")


def parse_arguments() -> argparse.Namespace:
    example = "Example: cohort compare runs/new --baseline runs/old --html report.html"
    parser = Parser("cohort compare", description=__doc__, epilog=example)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN_OR_DIR", help="a run, or a folder of runs")
    add("--baseline", type=Path, metavar="RUN_OR_DIR", help="default: the first group")
    add("--fail-if-worse", action="store_true", help="exit with 1 if any group is worse")
    add("--metric", default="reward", metavar="M", help="default: reward")
    add("--goal", choices=["max", "min"], help="default: min for losses and times, else max")
    add("--by", choices=["final", "area"], default="final", help="the figure that is judged")
    add("--margin", type=float, metavar="X", help="the largest difference that is equivalent")
    add("--threshold", type=float, metavar="X", help="the level to count steps and seconds to")
    add("--steps", type=int, metavar="N", help="compare up to step N, without shorter runs")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--html", type=Path, metavar="FILE", help="write a page of interactive curves")
    add("--plot", type=Path, metavar="FILE", help="write the metric's curves as .png or .svg")
    add("--axis", choices=AXES, action="append", help="of --plot; each one adds a panel")
    arguments = parser.parse_intermixed_args()
    if not 0 <= (arguments.margin or 0) < math.inf or not math.isfinite(arguments.threshold or 0):
        parser.error(
            "the values of --margin and --threshold must be finite, and a margin from 0 up"
        )
    if arguments.steps is not None and not 0 < arguments.steps < 2**53:
        parser.error("the value of --steps must be 1 or more")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg"):
        parser.error("the file of --plot must end in .png or .svg")
    if arguments.html and arguments.html.suffix in (".json", ".jsonl", ".yaml"):
        parser.error(f"--html would overwrite {arguments.html}. Name a file such as report.html")
    for file in filter(None, (arguments.html, arguments.plot)):
        if file.is_dir():
            parser.error(f"the result needs a file's name, but {file} is a folder")
    if arguments.fail_if_worse and not arguments.baseline and len(arguments.runs) == 1:
        parser.error("name the --baseline that --fail-if-worse is to judge against")
    return arguments


def load_groups(paths: list[Path], baseline: Path | None, metric: str) -> list[Group]:
    """Reads the runs under `paths` and `baseline`, and groups those that differ only in seed."""
    chosen = find_runs(baseline) if baseline else {}
    readers = chosen | {run: reader for path in paths for run, reader in find_runs(path).items()}
    if len(readers) > MAX_RUNS:
        raise InputError(f"These are {len(readers)} runs, over the limit of {MAX_RUNS}.")
    runs = {path: read({metric, *PANELS, *FINGERPRINT_METRICS}) for path, read in readers.items()}
    return group_runs(list(runs.values()), [runs[path] for path in chosen])


def failure_reason(comparison: Comparison) -> str | None:
    """Returns why --fail-if-worse should fail, or None if it passes."""
    for group in comparison.groups:
        if group.against_baseline and group.against_baseline.verdict == WORSE:
            return f"{group.name} is worse than the baseline."
    if comparison.doubts:
        return f"A worse result could be hidden: {comparison.doubts[0]}"
    if lone := next((group for group in comparison.groups if len(group.runs) < 2), None):
        raise InputError(
            f"--fail-if-worse could never fail, as the group {lone.name} has one seed. A group "
            "needs two or more runs, with the same settings and no seed twice."
        )
    return None


def main() -> str | None:
    """Runs the command. Returns why --fail-if-worse fails, if it does."""
    arguments = parse_arguments()
    groups = load_groups(arguments.runs, arguments.baseline, arguments.metric)
    if arguments.fail_if_worse and len(groups) == 1:
        raise InputError("--fail-if-worse needs two groups, but these runs differ only in seed.")
    names = (field.name for field in dataclasses.fields(Options))
    comparison = compare(groups, Options(*(getattr(arguments, name) for name in names)))
    if arguments.html:
        replace_file(arguments.html, page.render(groups, comparison))
    if arguments.plot:
        from cohort.comparing import image  # Matplotlib is slow to import

        axes, kind = arguments.axis or ["step"], arguments.plot.suffix[1:].lower()
        replace_file(arguments.plot, image.render(groups, comparison, axes, kind))
    if arguments.json:
        print(json.dumps(dataclasses.asdict(comparison), indent=2, default=str))
    else:
        print(terminal.render(groups, comparison))
        for file in filter(None, (arguments.html, arguments.plot)):
            print(f"The curves are in {terminal.printable(str(file))}", file=sys.stderr)
    return failure_reason(comparison) if arguments.fail_if_worse else None


def exit_with(status: int, message: object) -> NoReturn:
    print(f"cohort: {terminal.printable(str(message))}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    try:
        if reason := main():
            exit_with(FAILED, reason)
    except (InputError, OSError) as error:
        exit_with(BAD_INPUT, error)
    except ModuleNotFoundError as error:
        # Some packages are imported only when an input or a flag needs them.
        exit_with(BAD_INPUT, describe(error))
