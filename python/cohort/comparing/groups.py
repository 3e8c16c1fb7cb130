"""Puts together the runs that differ only in seed, and names each group by what sets it apart."""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cohort.comparing.run import Run
from cohort.errors import InputError

# Settings that change neither a run's numbers nor its speed.
BOOKKEEPING_SECTIONS = ("log.", "checkpoint.")
BOOKKEEPING_ENDINGS = ("timeout_s", "listen")
MODES_WITHOUT_ROUNDING = ("fp32", "bf16-pure")
MAX_KEYS_IN_NAME = 4


@dataclass(eq=False)
class Group:
    """Runs that differ only in seed."""

    runs: list[Run]
    name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ between groups


def settings_of(run: Run) -> dict[str, Any]:
    """Returns the settings that affect a run's curves. `steps` and `epochs` count only if the
    learning rate's schedule depends on them."""
    warmup = run.settings.get("optimizer.warmup_steps")
    is_fraction = isinstance(warmup, float) and 0 < warmup < 1
    ignores_length = run.settings.get("optimizer.schedule") == "constant" and not is_fraction
    return {
        key: value
        for key, value in run.settings.items()
        if not key.startswith(BOOKKEEPING_SECTIONS)
        and not key.endswith(BOOKKEEPING_ENDINGS)
        and not (ignores_length and key in ("steps", "epochs"))
        and _applies(key, run.settings)
    }


def _applies(key: str, settings: dict[str, Any]) -> bool:
    ignores_rounding = settings.get("precision.mode") in MODES_WITHOUT_ROUNDING
    return not (key == "precision.rounding" and ignores_rounding)


def text_of(value: Any) -> str:
    if isinstance(value, float):
        return json.dumps(value).replace("e-0", "e-")  # 1e-6, as people write it
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def group_runs(runs: Sequence[Run], baseline: Collection[Run] = ()) -> list[Group]:
    """Groups and names the runs, with the baseline's group first. If `baseline` is a single run,
    its whole group is the baseline."""

    def identity(run: Run) -> Hashable:
        settings = sorted((key, text_of(value)) for key, value in settings_of(run).items())
        return run.source, run.family, tuple(settings), len(baseline) > 1 and run in baseline

    groups = [
        Group(part) for alike in _split(runs, identity) for part in _split_repeated_seeds(alike)
    ]
    _name_groups(groups)
    chosen = [group for group in groups if any(run in baseline for run in group.runs)]
    if len(chosen) > 1:
        hint = " Other trainers' runs form a group where their paths differ only in a part seed=N."
        raise InputError(
            f"--baseline holds {len(chosen)} groups, such as {chosen[0].name} and "
            f"{chosen[1].name}. Name the folder of one."
            + ("" if all(run.settings for run in baseline) else hint)
        )
    return chosen + [group for group in groups if group not in chosen]


def _split(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts: dict[Hashable, list[Run]] = {}
    for run in runs:
        parts.setdefault(key(run), []).append(run)
    return list(parts.values())


def _split_repeated_seeds(runs: list[Run]) -> list[list[Run]]:
    """Splits runs by folder until no part has a seed twice, since a repeated seed is not an
    independent sample."""
    if len({run.seed for run in runs}) == len(runs):
        return [runs]
    depth = len(_common_folder(runs).parts)
    parts = _split(runs, lambda run: run.path.parts[: depth + 1])
    return [group for part in parts for group in _split_repeated_seeds(part)]


def _common_folder(runs: Sequence[Run]) -> Path:
    return Path(os.path.commonpath([run.path for run in runs]))


def _name_groups(groups: list[Group]) -> None:
    """Names each group by the settings in which groups differ, or else by its folder. Equal names
    get the folder added, and then a number."""
    configs = [settings for group in groups if (settings := settings_of(group.runs[0]))]
    keys = dict.fromkeys(key for settings in configs for key in settings)
    differing = [
        key
        for key in keys
        if len({text_of(each.get(key)) for each in configs if _applies(key, each)}) > 1
    ]
    shown = (
        differing
        if len(differing) <= MAX_KEYS_IN_NAME
        else _distinguishing_keys(differing, configs)
    )
    places = [group.runs[0].family or _common_folder(group.runs) for group in groups]
    top = Path(os.path.commonpath(places))
    folders = [_folder_name(place, top) for place in places]
    for group, folder in zip(groups, folders, strict=True):
        if settings := group.runs[0].settings:
            group.settings = {key: settings.get(key) for key in differing}
            group.name = " ".join(
                f"{key}={_shorten(text_of(settings.get(key)))}"
                for key in shown
                if _applies(key, settings)
            )
            if hidden := len(differing) - len(shown):
                group.name += f" and {hidden} more"
        group.name = group.name or folder

    counts = Counter(group.name for group in groups)
    for group, folder in zip(groups, folders, strict=True):
        if counts[group.name] > 1 and group.name != folder:
            group.name += f" in {folder}"
    counts = Counter(group.name for group in groups)
    for number, group in enumerate(groups, 1):
        if counts[group.name] > 1:
            group.name += f" #{number}"


def _folder_name(place: Path, top: Path) -> str:
    if place != top:
        return str(place.relative_to(top))
    is_trial = place.name.startswith("seed=")  # of a sweep, whose settings are in the folder above
    return f"{place.parent.name}/{place.name}" if is_trial else place.name


def _distinguishing_keys(keys: list[str], configs: list[dict[str, Any]]) -> list[str]:
    """Greedily picks the few keys that tell the most configs apart."""

    def count_distinct(chosen: list[str]) -> int:
        return len({tuple(text_of(each.get(key)) for key in chosen) for each in configs})

    selected: list[str] = []
    while len(selected) < MAX_KEYS_IN_NAME and count_distinct(selected) < count_distinct(keys):
        selected.append(max(keys, key=lambda key: count_distinct([*selected, key])))
    return selected


def _shorten(text: str, limit: int = 40) -> str:
    return text if len(text) <= limit else f"…{text[-limit:]}"
