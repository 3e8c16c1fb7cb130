"""Reads cohort's run folders, TRL's trainer_state.json, and TensorBoard's event files."""

import contextlib
import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import yaml

from cohort.comparing.run import SCORE, SECONDS, SOURCE, TOKENS, Curve, Run
from cohort.errors import InputError, describe
from cohort.secrets import without_secrets

MAX_RECORD_BYTES = 64 << 20  # of a line, an event or a config
MAX_STATE_BYTES = 1 << 30
HUGE = 1e100  # counts as infinite, so that sums of squares do not overflow
TOKENS_IN_STEP = "tokens_in_step"
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may be built without libyaml

# How a release ran that did not yet have the key, so that its runs group with today's.
BEFORE_THE_KEY: dict[str, Any] = {
    "checkpoint.best": None,
    "data.curriculum": None,
    "data.filter": None,
    "data.image_column": None,
    "grpo.advantage": "group",
    "grpo.correction_min": 0.0,
    "grpo.delta": None,
    "grpo.entropy_coef": 0.0,
    "grpo.generation_batches": 1,
    "grpo.multi_objective_aggregation": "sum_then_normalize",
    "grpo.off_policy_mask_threshold": None,
    "grpo.ref_model_mixup_alpha": 0.6,
    "grpo.ref_model_sync_steps": 512,
    "grpo.router_aux_loss_coef": 0.0,
    "grpo.sapo_temperature_neg": 1.05,
    "grpo.sapo_temperature_pos": 1.0,
    "grpo.sync_ref_model": False,
    "grpo.top_entropy_quantile": 1.0,
    "grpo.vespo_k_neg": 3.0,
    "grpo.vespo_k_pos": 2.0,
    "grpo.vespo_lambda_neg": 2.0,
    "grpo.vespo_lambda_pos": 3.0,
    "learner.offload_optimizer": False,
    "learner.reuse_activations": True,  # the default, since it changes no result
    "model.base": None,
    "model.frozen": [],
    "model.lora.rslora": False,
    "model.quantization": None,
    "model.revision": None,
    "precision.rounding": "nearest",
    "rollout.agent": None,
    "rollout.environment": None,
    "rollout.max_turns": None,
    "rollout.on_error": "worst",
    "rollout.stop": [],
    "rollout.tool_parser": None,
    "rollout.tool_threads": 1,  # the default, since it changes no result
    "rollout.tool_timeout_s": 60.0,
    "rollout.tools": [],
    "teacher.path": None,
    "teacher.quantization": None,
    "teacher.weight": 1.0,
    "updates": None,
    "warmup.data": None,
    "warmup.learning_rate": None,
    "warmup.rows_per_step": 16,
    "warmup.steps": 0,
}
BEFORE_A_REWARDS_KEY = {"device": "cpu", "model": None}

# Other trainers' names for cohort's metrics, once "train/" is cut off. Most of TRL's are the same.
ALIASES = {
    "sampling/sampling_logp_difference/mean": "logprob_gap/mean",  # TRL
    "sampling/sampling_logp_difference/max": "logprob_gap/max",
    "critic/score/mean": "reward",  # verl
    "actor/entropy": "entropy",
    "actor/kl_loss": "kl",
    "actor/grad_norm": "grad_norm",
    "actor/pg_loss": "loss",
    "response_length/mean": "completions/mean_length",
    "perf/time_per_step": "step_time",
    "perf/total_num_tokens": TOKENS_IN_STEP,
    "approx_entropy": "entropy",  # NeMo-RL
    "kl_penalty": "kl",
    "mean_gen_tokens_per_sample": "completions/mean_length",
    "timing/train/total_step_time": "step_time",
    "total_num_tokens": TOKENS_IN_STEP,
}


class MetricLog:
    """Collects the wanted metrics. A step that comes again, as after a resume, counts once."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self._wanted = dict.fromkeys([*wanted, TOKENS, TOKENS_IN_STEP, "step_time"])
        self._values: dict[str, dict[float, Any]] = defaultdict(dict)
        self._metrics: set[str] = set()

    def add(self, step: float, values: dict[str, Any]) -> None:
        if new := values.keys() - self._metrics:
            self._metrics |= new
            self._wanted |= dict.fromkeys(
                name for name in values if SCORE.fullmatch(name) or SOURCE.fullmatch(name)
            )
        for name in self._wanted:
            if name in values:
                self._values[name][step] = values[name]

    def to_run(self, path: Path, source: str) -> Run:
        curves = {name: _curve_of(values) for name, values in self._values.items()}
        for total, part in ((SECONDS, "step_time"), (TOKENS, TOKENS_IN_STEP)):
            if total not in curves and part in curves:
                curves[total] = _running_total(curves[part].finite())
        return Run(path, source, curves, self._metrics - {"step"})


def _curve_of(by_step: dict[float, Any]) -> Curve:
    steps = np.array(list(by_step), dtype=float)
    values = np.array(
        [
            value if isinstance(value, (float, int)) and -HUGE < value < HUGE else math.nan
            for value in by_step.values()
        ],
        dtype=float,
    )
    order = np.argsort(steps)
    return Curve(steps[order], values[order])


def _running_total(per_step: Curve) -> Curve:
    """Accumulates a per-step quantity. A trainer that logs every few steps gives their mean, so
    each value is multiplied by the steps since the last."""
    return Curve(per_step.steps, np.cumsum(per_step.values * np.diff(per_step.steps, prepend=0)))


def _is_entry(entry: Any, key: str = "step") -> bool:
    return isinstance(entry, dict) and isinstance(step := entry.get(key), int) and 0 <= step < 2**53


def _cohort_name(name: str) -> str:
    """Translates another trainer's name for a metric into cohort's."""
    name = re.sub("^eval_", "eval/", name.removeprefix("train/"))
    return ALIASES.get(name, name)


def parse_line(line: bytes) -> Any:
    """Parses a line of JSON, which may hold NaN. Returns None if it is invalid."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            return json.loads(line, parse_int=lambda text: int(text[:18]))  # it knows NaN
        except (ValueError, RecursionError):
            return None


def _read_whole(file: Path, limit: int, parse: Callable[[bytes], Any]) -> Any:
    if file.stat().st_size > limit:
        raise InputError(f"{file} is over the limit of {limit >> 20} MiB.")
    try:
        return parse(file.read_bytes())
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{file} is damaged or half-written ({describe(error)}).") from error


def _flatten(value: Any, key: str = "", depth: int = 0) -> dict[str, Any]:
    """Flattens a nested config into dotted keys."""
    if key == "rewards" and isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or depth == 3:
        return {key: _without_own_folder(value)}
    parts = (_flatten(item, f"{key}.{name}".lstrip("."), depth + 1) for name, item in value.items())
    return {name: item for part in parts for name, item in part.items()}


def _parse_config(text: bytes) -> dict[str, Any]:
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text, YAML_LOADER)):
        raise ValueError("a run's config has no aliases")  # which could expand without bound
    config = yaml.load(text, YAML_LOADER)
    if not isinstance(config, dict):
        raise ValueError("it holds no settings")
    return _flatten(without_secrets(config))


def _without_own_folder(value: Any) -> Any:
    """Shortens the path of an input that the Python API has written into a run, to what is the same
    in every run with that input."""
    if isinstance(value, list):
        return [_without_own_folder(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"^/.*/inputs/((?:rows|functions|model|base)\b[^/~]*)(~\w+)?", r"\1", value)
    return value


def read_settings(folder: Path) -> dict[str, Any]:
    """Reads the config.yaml of a run or a checkpoint, by dotted key."""
    settings: dict[str, Any] = _read_whole(folder / "config.yaml", MAX_RECORD_BYTES, _parse_config)
    for key, value in BEFORE_THE_KEY.items():
        settings.setdefault(key, value)
    for key in [key for key in settings if re.fullmatch(r"rewards\.\d+\.function", key)]:
        for name, value in BEFORE_A_REWARDS_KEY.items():
            settings.setdefault(key.removesuffix("function") + name, value)
    return settings


def read_json(file: Path) -> Any:
    """Reads one of a run's small files. Returns None if it is missing."""
    return _read_whole(file, MAX_RECORD_BYTES, json.loads) if file.is_file() else None


def _read_lines_into(log: MetricLog, file: Path) -> list[str]:
    """Returns a note if any line is damaged."""
    damaged = []
    with file.open("rb") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES), b""), 1):
            if _is_entry(entry := parse_line(line), "warmup_step"):  # on an axis of its own
                log.add(entry.pop("warmup_step"), entry)
            elif _is_entry(entry):
                log.add(entry["step"], entry)
            elif line.endswith(b"\n") and line.strip():  # without an end it is still being written
                damaged.append(number)
    if not damaged:
        return []
    return [f"{file}: skipped {len(damaged)} of its lines as damaged, from line {damaged[0]} on."]


def _step_of(manifest: Path) -> int:
    number = manifest.parent.name.removeprefix("step_")
    return int(number) if number.isdecimal() else -1


def read_cohort(folder: Path, wanted: Iterable[str]) -> Run:
    log = MetricLog(wanted)
    trunk = folder / "trunk_metrics.jsonl"
    notes = _read_lines_into(log, trunk) if trunk.is_file() else []
    notes += _read_lines_into(log, folder / "metrics.jsonl")
    run = log.to_run(folder, "cohort")
    run.notes = notes
    if _is_entry(origin := read_json(folder / "branch.json")):
        run.from_step = origin["step"]
    for manifest in sorted(folder.glob("checkpoints/step_*/manifest.json"), key=_step_of)[-1:]:
        with contextlib.suppress(InputError, OSError, KeyError, TypeError):  # it is old or pruned
            run.digests = dict(read_json(manifest)["inputs"]["text"])
    if step := read_json(folder / "logs/comparable_after"):
        run.comparable_after = step if isinstance(step, int) else 0
        notes.append(f"{folder} has other rewards or held-out rows after step {step} than before.")
    if (folder / "config.yaml").is_file():
        run.settings = read_settings(folder) | {"from_step": run.from_step}
        seed = run.settings.pop("seed", 0)
        run.seed = seed if isinstance(seed, int) else None
    return run


def read_trainer_state(path: Path, file: Path, wanted: Iterable[str]) -> Run:
    state = _read_whole(file, MAX_STATE_BYTES, json.loads)
    history = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(history, list):
        raise InputError(f"{file} has no log_history, so it is not a trainer_state.json.")
    log = MetricLog(wanted)
    for entry in filter(_is_entry, history):
        log.add(entry["step"], {_cohort_name(name): value for name, value in entry.items()})
    return log.to_run(path, "TRL")


def _records(file: Path) -> Iterator[bytes]:
    """Yields the records of an event file, without verifying their checksums. TensorBoard's own
    reader computes those in Python, which is many times slower."""
    with file.open("rb") as stream:
        while len(header := stream.read(12)) == 12:  # the length, and its checksum
            [size] = struct.unpack_from("<Q", header)
            if size > MAX_RECORD_BYTES:
                raise InputError(f"{file} is damaged, or not one of TensorBoard's event files.")
            record = stream.read(size)
            if len(stream.read(4)) == 4:  # else it is still being written
                yield record


def _scalars_of(event: Any) -> dict[str, float]:
    scalars = {}
    for item in event.summary.value:
        if item.HasField("simple_value"):
            scalars[_cohort_name(item.tag)] = item.simple_value
        elif len(numbers := [*item.tensor.float_val, *item.tensor.double_val]) == 1:
            scalars[_cohort_name(item.tag)] = numbers[0]
    return scalars


def read_events(path: Path, files: Iterable[Path], wanted: Iterable[str]) -> Run:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    log = MetricLog(wanted)
    clock: dict[float, float] = {}  # seconds since its file was opened, or the step before ended
    for file in sorted(files):  # their names begin with the time
        previous = None
        for record in _records(file):
            try:
                event = Event.FromString(record)
            except DecodeError as error:
                raise InputError(f"{file} is damaged ({describe(error)}).") from error
            previous = previous or event
            if scalars := _scalars_of(event):
                log.add(event.step, scalars)
                if event.step > previous.step:
                    clock[event.step], previous = event.wall_time - previous.wall_time, event
    run = log.to_run(path, "TensorBoard")
    waits = _curve_of(clock)
    run.curves.setdefault(SECONDS, Curve(waits.steps, np.cumsum(waits.values.clip(min=0))))
    return run
