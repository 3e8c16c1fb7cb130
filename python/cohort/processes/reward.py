"""Loads one reward, and calls it as its signature asks: as TRL does, as verl does, or through C."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from cohort.errors import InputError, describe
from cohort.processes.jobs import Case, RewardSummary
from cohort.processes.native import load_native
from cohort.processes.results import CallResult
from cohort.processes.states import has_state
from cohort.user_code import (
    column_finder,
    digest_of,
    file_of,
    is_decorated,
    is_library,
    named_parameters,
    owner_of,
    required,
)

TRL_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
)
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = tuple(f"{name}s" for name in VERL_ARGUMENTS)


class Reward:
    """One loaded reward function.

    Its parameters decide how it is called. With `solution_str` it is a verl reward, called once for
    each completion, and with `solution_strs` a batched verl reward. Any other Python function is
    called as in TRL. A symbol in a shared library is called once for each completion.
    """

    def __init__(
        self, reference: str, kwargs: dict[str, Any], load: Callable[[str], Callable[..., Any]]
    ) -> None:
        self.reference = reference
        self._is_native = is_library(reference)
        if self._is_native:
            self._function = load_native(reference, kwargs)
        else:
            self._function, kwargs = _instantiate(reference, load(reference), kwargs)
        self._kwargs = kwargs
        self.owner = owner_of(self._function)
        self._named, self._has_var_kwargs = named_parameters(self._function)
        is_plural = "solution_strs" in self._named
        self._standard_names = (
            VERL_ARGUMENTS
            if "solution_str" in self._named
            else VERL_BATCH_ARGUMENTS
            if is_plural
            else TRL_ARGUMENTS
        )
        self.takes_one = self._is_native or self._standard_names is VERL_ARGUMENTS
        self._columns = self._asked_columns()
        unknown = kwargs.keys() - self._named.keys()
        if unknown and not self._has_var_kwargs and not self._is_native:
            raise InputError(
                f"{reference} takes no argument {min(unknown)}; remove it from kwargs."
            )

    def _asked_columns(self) -> list[str] | None:
        """Returns the names of the columns that the reward may read, or None for all columns."""
        if self._is_native or (self._has_var_kwargs and self._standard_names is TRL_ARGUMENTS):
            return None
        if self._standard_names is TRL_ARGUMENTS:
            return [*self._named]
        extra = ["extra_info"] if self._has_var_kwargs or self._names("extra_info") else []
        return [*self._named, "data_source", "reward_model", "ground_truth", *extra]

    def _names(self, argument: str) -> bool:
        """Whether it is a verl reward that names this argument, or its plural if it is batched."""
        return any(
            name in self._named and name in self._standard_names
            for name in (argument, f"{argument}s")
        )

    def summary(self) -> RewardSummary:
        may_be_supplied = self._is_native or is_decorated(self._function)
        needed = (
            [] if may_be_supplied else required(self._named, [*self._standard_names, *self._kwargs])
        )
        return RewardSummary(
            takes_one=self.takes_one,
            is_async=is_async(self._function),
            given=[*self._standard_names],
            needs=needed,
            columns=self._columns,
            needs_ground_truth=self._names("ground_truth"),
            digest=digest_of(self.reference),
            has_state=has_state(self.owner),
        )

    def call(
        self,
        cases: list[Case],
        state: dict[str, Any],
        environments: Sequence[Any] | None,
        result: CallResult,
    ) -> Any:
        """Calls the reward, and returns its unchecked value, which may be awaitable. What it logs
        goes into `result`."""
        if self._is_native:
            [case] = cases
            step = state["global_step"]
            return self._function(case.prompt_text, case.text, case.ids, case.row, step)
        if self._standard_names is TRL_ARGUMENTS:
            arguments = _trl_arguments(cases, state, environments, result)
        else:
            columns = zip(*map(self._verl_arguments, cases))
            arguments = dict(zip(self._standard_names, map(self._as_argument, columns)))
        chosen = dict(arguments) if self._has_var_kwargs else {}
        find_argument, find_column = column_finder(arguments), column_finder(cases[0].row)
        for name in self._named:
            if (found := find_argument(name)) is not None:
                chosen[name] = arguments[found]
        for name in required(self._named, [*chosen, *self._kwargs]):  # a column, in verl's form
            if (found := find_column(name)) is not None:
                chosen[name] = self._as_argument([case.row[found] for case in cases])
        return self._function(**{**chosen, **self._kwargs})

    def _as_argument(self, by_completion: Sequence[Any]) -> Any:
        return by_completion[0] if self.takes_one else [*by_completion]

    def _verl_arguments(self, case: Case) -> list[Any]:
        find = column_finder(case.row)
        names = "data_source", "reward_model", "ground_truth", "extra_info"
        row = {name: case.row[find(name)] for name in names if find(name) is not None}
        model = _as_dict(row.get("reward_model"))
        holder = model if isinstance(model, dict) and "ground_truth" in model else row
        if "ground_truth" not in holder and self._names("ground_truth"):
            raise KeyError("the row has neither reward_model.ground_truth nor ground_truth")
        extra_info = _as_dict(row.get("extra_info")) or {}
        return [row.get("data_source"), case.text, holder.get("ground_truth"), extra_info]


def _as_dict(value: Any) -> Any:
    """Reads a dict that a file holds as text: in JSON, or as pandas writes it to a CSV file."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                if isinstance(parsed := parse(value), dict):
                    return parsed
    return value


def _trl_arguments(
    cases: list[Case], state: dict[str, Any], environments: Sequence[Any] | None, result: CallResult
) -> dict[str, Any]:
    def completion_of(case: Case) -> Any:
        if case.messages is not None:
            return case.messages
        is_chat = not isinstance(case.prompt, str)
        return [{"role": "assistant", "content": case.text}] if is_chat else case.text

    names = dict.fromkeys(name for case in cases for name in case.row)
    columns = [name for name in names if name not in ("prompt", "completion")]
    return {
        **{name: [case.row.get(name) for case in cases] for name in columns},
        "prompts": [case.prompt for case in cases],
        "completions": [*map(completion_of, cases)],
        "completion_ids": [case.ids for case in cases],
        "trainer_state": SimpleNamespace(**state),
        "log_metric": result.log_metric,
        "log_extra": result.log_extra,
        **({} if environments is None else {"environments": environments}),
    }


def is_async(function: Any) -> bool:
    if isinstance(function, functools.partial):
        return is_async(function.func)
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _instantiate(
    reference: str, function: Callable[..., Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """If `function` is a class or a factory, calls it with `kwargs` to make the reward.

    A factory is a synchronous function that needs nothing but `kwargs`, and takes neither **kwargs
    nor an argument of TRL or verl. Returns the reward, and the kwargs still to pass on each call.
    """
    if not inspect.isclass(function):
        named, has_var_kwargs = named_parameters(function)
        sees_completions = has_var_kwargs or named.keys() & {
            *TRL_ARGUMENTS,
            *VERL_ARGUMENTS,
            *VERL_BATCH_ARGUMENTS,
        }
        if sees_completions or required(named, [*kwargs]) or is_async(function):
            return function, kwargs
    try:
        made = function(**kwargs)
    except (Exception, SystemExit) as error:
        cause = describe(error, file_of(reference))
        raise InputError(f"{reference} failed when called with its kwargs ({cause}).") from error
    if not callable(made):
        raise InputError(
            f"{reference} neither takes completions or solution_str, nor returns a function."
        )
    return made, {}
