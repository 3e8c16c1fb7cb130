"""An installed environment of the verifiers library, played as an agent on cohort's endpoint."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import typing
from statistics import fmean
from typing import Any

from cohort.digests import digest_of_parts
from cohort.errors import InputError, describe, how_to_install
from cohort.processes.jobs import KEY_IS_MODEL, Row
from cohort.user_code import seed_user_code

MAX_TASKS = 1_000_000
ENDLESS_TASKS = 10_000  # that are taken of a taskset without an end
HELD_OUT_SPLITS = "test", "validation", "eval"
HELD_OUT_EVERY, MAX_HELD_OUT = 10, 100  # of a taskset that has no such split
KEY_VARIABLE = "COHORT_VERIFIERS_KEY"


class VerifiersEnvironment:
    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        try:
            import verifiers.v1 as vf
        except ImportError as error:
            raise InputError(
                f"rollout.environment needs verifiers 0.4 or later ({error}). Set reward_python to "
                f"a Python that has it, or {how_to_install('verifiers')}."
            ) from error
        self._vf = vf
        self._resources = contextlib.AsyncExitStack()
        self._started: asyncio.Future[None] | None = None
        seed_user_code("verifiers")  # so that all processes load the same tasks
        try:
            config = self._config_of(name, kwargs)
            self._environment = vf.load_environment(config)
            self._tasks = self._split_tasks(config.taskset)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"verifiers:{name} does not load ({describe(error)}).") from error
        self.digest = digest_of_parts([config.model_dump_json()])

    def _config_of(self, name: str, kwargs: dict[str, Any]) -> Any:
        """Keys that the environment's config lacks are its taskset's. Where they do not say, the
        policy runs on this machine, in a harness that runs none of the model's commands."""
        vf = self._vf
        fields = vf.env_config_type(name, kwargs.get("id", "")).model_fields
        settings = {key: value for key, value in kwargs.items() if key in fields}
        taskset = {key: value for key, value in kwargs.items() if key not in fields}
        settings["taskset"] = taskset | settings.get("taskset", {}) | {"id": name}
        if "train" in _splits_of(vf.taskset_config_type(name)):
            settings["taskset"].setdefault("split", "train")
        seats = {k: v for k, v in vf.resolve_env_config(settings) if isinstance(v, vf.AgentConfig)}
        ours = [key for key, seat in seats.items() if seat.client is None]
        if len(ours) != 1:
            raise InputError(
                f"verifiers:{name} has the agents {', '.join(seats)}, and cohort trains one. Give "
                "each other one a model and a client in rollout.environment_kwargs."
            )
        [self._seat] = ours
        for key, seat in seats.items():
            defaults: dict[str, Any] = {}
            if "runtime" not in seat.model_fields_set:
                defaults["runtime"] = {"type": "subprocess"}
            if seat.harness is None and vf.default_harness_id(name) == "bash":
                defaults["harness"] = {"id": "null"}
            settings[key] = defaults | settings.get(key, {})
        return vf.resolve_env_config(settings)

    def _split_tasks(self, config: Any) -> dict[bool, list[Any]]:
        """The tasks, by whether they are held out."""
        tasks = _tasks_of(self._environment.taskset)
        for split in HELD_OUT_SPLITS:
            if split in _splits_of(type(config)) and split != config.split:
                held_out = self._vf.load_taskset(config.model_copy(update={"split": split}))
                return {False: tasks, True: _tasks_of(held_out)}
        chosen = range(min(HELD_OUT_EVERY, len(tasks)) - 1, len(tasks), HELD_OUT_EVERY)
        chosen = chosen[:MAX_HELD_OUT]
        if len(tasks) < 2:
            raise ValueError("it needs two tasks or more, since some are held out")
        rest = [task for index, task in enumerate(tasks) if index not in chosen]
        return {False: rest, True: [tasks[index] for index in chosen]}

    def digests_of_tasks(self, is_held_out: bool) -> list[str]:
        return [task.hash for task in self._tasks[is_held_out]]

    async def start(self) -> None:
        """Starts the servers that all episodes share, once."""
        self._started = self._started or asyncio.ensure_future(
            self._resources.enter_async_context(self._environment.serving())
        )
        await asyncio.shield(self._started)

    async def play(self, row: Row, base_url: str, key: str) -> dict[str, float]:
        """Returns the episode's score, and its rewards and metrics by name."""
        vf, environment = self._vf, self._environment
        # verifiers keeps a client for each key that it has seen, so the model names the episode.
        os.environ[KEY_VARIABLE] = KEY_IS_MODEL
        client = vf.EvalClientConfig(base_url=base_url, api_key_var=KEY_VARIABLE)
        task = self._tasks[row["is_held_out"]][row["task"]]
        episode = await environment.run_episode(task, vf.ModelContext(key, client))
        traces = [trace for trace in episode.traces if trace.agent.name == self._seat]
        if not environment.complete(episode) or not traces:
            errors = [
                *episode.errors,
                *(error for trace in episode.traces for error in trace.errors),
            ]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        values: dict[str, list[float]] = {}
        for trace in traces:
            scores = {name: reward.score for name, reward in trace.rewards.items() if reward}
            for name, value in (trace.metrics | scores | {"score": trace.reward}).items():
                if value is not None:
                    values.setdefault(name, []).append(value)
        return {name: fmean(each) for name, each in values.items()}

    async def close(self) -> None:
        await self._resources.aclose()


def _splits_of(config_type: Any) -> list[Any]:
    """The values that a taskset's `split` is known to take. One whose default is held out is taken
    to have the usual split for training."""
    field = config_type.model_fields.get("split")
    if field is None:
        return []
    values = [*typing.get_args(field.annotation)]
    values += [value for kind in values for value in typing.get_args(kind)]  # in a union
    names = [value for value in values if isinstance(value, str)]
    return names or (["train", field.default] if field.default in HELD_OUT_SPLITS else [])


def _tasks_of(taskset: Any) -> list[Any]:
    tasks = [*itertools.islice(taskset, MAX_TASKS + 1 if taskset.bounded else ENDLESS_TASKS)]
    if len(tasks) > MAX_TASKS:
        raise ValueError(f"it has over {MAX_TASKS:,} tasks, which is the limit")
    return tasks
