"""Finds the runs in the files and folders that the user names."""

import re
from collections.abc import Callable, Collection
from functools import partial
from itertools import takewhile
from pathlib import Path

from cohort.comparing.readers import read_cohort, read_events, read_json, read_trainer_state
from cohort.comparing.run import Run
from cohort.errors import InputError

MAX_FOLDERS = 100_000
IGNORED_FOLDER = re.compile(r"^\.|\.old-\d+$")
SEED = re.compile(r"[-_,. ]?seed[-_= ]?(\d{1,18})", re.IGNORECASE)
# The folders that transformers and NeMo-RL make for each launch's logs.
LAUNCH_FOLDER = re.compile(r"runs$|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d|exp_\d+$")

# Reads a run, given the names of the metrics to keep.
Reader = Callable[[Collection[str]], Run]


def find_runs(path: Path) -> dict[Path, Reader]:
    """Returns a reader for each run at or under `path`, by the run's own path."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder's path.")
    path = path.resolve()
    found = _in_file(path) if path.is_file() else _in_folder(path)
    if not found:
        raise InputError(
            f"{path} holds no run. Name a folder with metrics.jsonl, trainer_state.json or "
            "TensorBoard's event files, or one above such folders."
        )
    return {run: partial(_read, reader) for run, reader in found.items()}


def _read(reader: Reader, wanted: Collection[str]) -> Run:
    """Reads a run. If it has no config, takes its seed from a part of its path such as seed=1, and
    its family from the path without that part."""
    run = reader(wanted)
    if not run.settings:
        run.family = run.path
        for path in (run.path, *run.path.parents):
            if match := SEED.search(path.name):
                below = takewhile(
                    lambda part: not LAUNCH_FOLDER.match(part), run.path.relative_to(path).parts
                )
                run.seed = int(match[1])
                run.family = path.parent.joinpath(SEED.sub("", path.name), *below)
                break
    return run


def _is_event_file(path: Path) -> bool:
    return "tfevents" in path.name and path.is_file()


def _in_file(file: Path) -> dict[Path, Reader]:
    if file.name == "metrics.jsonl":
        return {file.parent: partial(read_cohort, file.parent)}
    if file.suffix == ".json":
        path = file.parent if file.name == "trainer_state.json" else file
        return {path: partial(read_trainer_state, path, file)}
    return {file: partial(read_events, file, [file])} if _is_event_file(file) else {}


def _natural_order(path: Path) -> list[str | int]:
    """A sort key that puts checkpoint-9 before checkpoint-10."""
    parts = re.split("([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _runs_of_sweep(folder: Path) -> list[Path]:
    """The runs of a sweep's folder in the sweep's own order, in which the baseline is first."""
    match read_json(folder / "sweep.json"):
        case {"runs": [*names]}:
            runs = (folder / name for name in names if isinstance(name, str))
            return [run for run in runs if run.is_dir() and run.resolve().is_relative_to(folder)]
    return []


def _in_folder(top: Path) -> dict[Path, Reader]:
    found: dict[Path, Reader] = {}
    seen = set()
    waiting = [top]
    while waiting:
        if (folder := waiting.pop().resolve()) in seen:  # a link leads back
            continue
        seen.add(folder)
        if len(seen) > MAX_FOLDERS:
            raise InputError(f"{top} holds over {MAX_FOLDERS} folders. Name one nearer the runs.")
        if (folder / "metrics.jsonl").is_file():
            found[folder] = partial(read_cohort, folder)
            continue
        states = sorted(folder.glob("checkpoint-*/trainer_state.json"), key=_natural_order)
        if states := [*states, *folder.glob("trainer_state.json")]:
            found[folder] = partial(read_trainer_state, folder, states[-1])
            continue
        entries = sorted(folder.iterdir(), key=_natural_order, reverse=True)
        if events := list(filter(_is_event_file, entries)):
            found[folder] = partial(read_events, folder, events)
        waiting += [
            path for path in entries if path.is_dir() and not IGNORED_FOLDER.search(path.name)
        ]
        waiting += reversed(_runs_of_sweep(folder))  # which are thus found first
    return found
