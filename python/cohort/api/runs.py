"""Trains from cohort's own configs, and compares runs, from Python."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cohort.api import program
from cohort.api.inputs import Inputs, distinct, fingerprint_of, name_of
from cohort.errors import InputError

if TYPE_CHECKING:
    from cohort.comparing.comparison import Comparison

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A run's folder. Each property reads its file anew."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._lines("metrics.jsonl")

    @property
    def samples(self) -> list[dict[str, Any]]:
        return self._lines("samples.jsonl")

    @property
    def model_path(self) -> Path:
        """The trained model or adapter, which is there once the run has finished."""
        return self.path / "model"

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        steps = (folder.name[len("step_") :] for folder in self.path.glob("checkpoints/step_*"))
        return max((int(step) for step in steps if step.isdigit()), default=0)

    def _lines(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.path / name).read_bytes().split(b"\n")[:-1]]


def train(
    config: PathLike | Mapping[str, Any],
    rewards: Sequence[Callable[..., Any] | Mapping[str, Any]] | None = None,
    *,
    fresh: bool = False,
    from_checkpoint: PathLike | None = None,
    **settings: Any,
) -> Run:
    """As `cohort train`, with a config's file or a dict. `settings` override it, such as `steps=20`
    or `rollout={"workers": 1}`. `rewards` replace its rewards: each is a function, or a config's
    item whose `function` may be one. `from_checkpoint` is `--from`. An interrupt saves, and the
    same call resumes."""
    if isinstance(config, Mapping):
        settings_in_order = [dict(config), settings]
        rewards = rewards or settings_in_order[0].pop("rewards", None)
    else:
        settings_in_order = [settings]
    items: list[dict[str, Any]] = [
        dict(each) if isinstance(each, Mapping) else {"function": each} for each in rewards or []
    ]
    own = {f"reward_{i}": item for i, item in enumerate(items) if callable(item.get("function"))}
    functions = {key: item["function"] for key, item in own.items()}
    names = distinct([item.get("name") or name_of(item["function"]) for item in own.values()])

    def overrides(source: object) -> list[str]:
        for (key, item), name in zip(own.items(), names, strict=True):
            item |= {"function": f"{source}:{key}", "name": name}
        layers = [*settings_in_order, {"rewards": items} if items else {}]
        pairs = [f"{key}={as_yaml(value)}" for layer in layers for key, value in layer.items()]
        return pairs + (["--from", os.fspath(from_checkpoint)] if from_checkpoint else [])

    with tempfile.TemporaryDirectory() as scratch:
        # A dict is all overrides, so that its paths start from the current folder.
        file = Path(scratch, "run.yaml") if isinstance(config, Mapping) else Path(config)
        Path(scratch, "run.yaml").write_text("{}")
        # The functions' file goes into the run's folder, so its default name cannot depend on that.
        stand_in = f"functions_{fingerprint_of(functions.values())}"
        output = Path(program.run(["output", file, *overrides(stand_in)]) or "")
        labels = dict(zip(own, names, strict=True))
        source = Inputs(output).functions(functions, labels) if functions else None
        arguments = [*overrides(source), f"output={as_yaml(output)}", *["--fresh"] * fresh]
        print(program.run(["train", file, *arguments]), end="")
    return Run(output)


def as_yaml(value: Any) -> str:
    """JSON is YAML. NumPy's numbers become plain ones, and paths text."""

    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise ValueError(f"{other!r:.80} cannot be a setting. Name a function as file.py:name.")

    return json.dumps(value, ensure_ascii=False, default=plain)


def compare(
    runs: Iterable[PathLike] | PathLike, *, baseline: PathLike | None = None, **options: Any
) -> "Comparison":
    """As `cohort compare`: prints its table, and returns its figures. `options` are its flags
    `metric`, `goal`, `by`, `margin`, `threshold` and `steps`."""
    from cohort.comparing import comparison, terminal
    from cohort.comparing.__main__ import load_groups

    chosen = comparison.Options(**options)
    paths = [Path(run) for run in ([runs] if isinstance(runs, (str, os.PathLike)) else runs)]
    try:
        groups = load_groups(paths, Path(baseline) if baseline else None, chosen.metric)
        result = comparison.compare(groups, chosen)
    except InputError as error:
        raise ValueError(str(error)) from None
    print(terminal.render(groups, result))
    return result
