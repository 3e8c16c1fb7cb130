"""Trains from cohort's own configs, and compares runs, from Python."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cohort.api import link
from cohort.api.rows import ServedRows
from cohort.api.script import Script, distinct
from cohort.errors import InputError
from cohort.user_code import name_of

if TYPE_CHECKING:
    from cohort.comparing.comparison import Comparison

PathLike = str | os.PathLike[str]
SOURCE_KEYS = {"path", "name", "split", "revision", "weight"}


@dataclass(frozen=True)
class Run:
    """A run's folder. Each property reads its file anew."""

    path: Path
    # The metrics of a step whose callbacks are running, as its line may yet get an evaluation.
    unwritten: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._lines("metrics.jsonl") + self.unwritten

    @property
    def samples(self) -> list[dict[str, Any]]:
        return self._lines("samples.jsonl")

    @property
    def model_path(self) -> Path:
        """The trained model or adapter, which is there once the run has finished."""
        return self.path / "model"

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, or 0. A warm-up's steps do not count."""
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
    item whose `function` may be one. A loss, tools, an environment, an agent and rows may be
    objects too. `from_checkpoint` is `--from`. An interrupt saves, and the same call resumes."""
    script = Script()
    layers = [config] if isinstance(config, Mapping) else []
    layers += [settings, {"rewards": rewards} if rewards else {}]
    layers = [{key: _served(key, value, script) for key, value in each.items()} for each in layers]
    if False in script.rows and not any(layer.get("output") for layer in layers):
        raise ValueError("Rows that are an object cannot name a default folder. Give an output.")
    # A dict is all overrides, so that its paths start from the current folder.
    arguments = overrides_of(*layers)
    if not isinstance(config, Mapping):
        arguments[0] = os.fspath(config)
    arguments += ["--from", os.fspath(from_checkpoint)] if from_checkpoint else []
    output = Path(link.run(["output", *arguments]))
    print(link.run(["train", *arguments, *["--fresh"] * fresh], script=script), end="")
    return Run(output)


def _served(key: str, value: Any, script: Script) -> Any:
    """Returns a setting with references in place of the objects that the script serves."""
    if key in ("data", "rollout", "grpo") and isinstance(value, Mapping):
        return {name: _served(f"{key}.{name}", each, script) for name, each in value.items()}
    if key in ("rollout.environment", "rollout.agent") and callable(value):
        return script.add_function(key.removeprefix("rollout."), value)
    if key == "grpo.loss_type" and callable(value):
        return script.add_function("loss", value)
    if key == "rollout.tools" and isinstance(value, (list, tuple)):
        return [
            script.add_function(f"tool_{i}", t) if callable(t) else t for i, t in enumerate(value)
        ]
    if key in ("data.train", "data.eval") and _is_rows(value):
        is_held_out = key == "data.eval"
        return script.add_rows(
            "eval_rows" if is_held_out else "rows", ServedRows(value, is_held_out)
        )
    if key != "rewards" or not isinstance(value, (list, tuple)):
        return value
    items = [dict(each) if isinstance(each, Mapping) else {"function": each} for each in value]
    own = {index: item for index, item in enumerate(items) if callable(item.get("function"))}
    names = distinct([item.get("name") or name_of(item["function"]) for item in own.values()])
    for (index, item), name in zip(own.items(), names, strict=True):
        item |= {"function": script.add_function(f"reward_{index}", item["function"]), "name": name}
    return items


def _is_rows(value: Any) -> bool:
    """Whether a setting holds rows, rather than the sources that a config names."""

    def is_source(each: Any) -> bool:
        is_keys = isinstance(each, Mapping) and {*each} <= SOURCE_KEYS
        return is_keys or each is None or isinstance(each, (str, os.PathLike))

    return not all(map(is_source, value[:1] if isinstance(value, (list, tuple)) else [value]))


def overrides_of(*layers: Mapping[str, Any]) -> list[str]:
    """The arguments that give a command only these settings. A later layer overrides."""
    pairs = (f"{key}={as_yaml(value)}" for layer in layers for key, value in layer.items())
    return [str(Path(__file__).with_name("run.yaml")), *pairs]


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
