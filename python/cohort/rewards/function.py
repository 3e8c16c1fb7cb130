"""Loads one reward, and calls it as its signature asks: as TRL does, as verl does, or through C."""

from __future__ import annotations

import ast
import contextlib
import copy
import dis
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from cohort.errors import InputError, describe
from cohort.rewards.native import load_native
from cohort.rewards.results import CallResult
from cohort.user_code import (
    column_finder,
    digest_of,
    file_of,
    is_decorated,
    is_library,
    load_function,
    parameters_of,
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


@dataclass
class RewardInput:
    """The input of one reward call: some completions of one prompt, and that prompt's row."""

    prompt: Any  # text or messages
    prompt_text: str
    row: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    state: dict[str, Any]  # the attributes of trainer_state
    # If the completions are episodes, each one's `key`, `prompt` and `messages`.
    episodes: list[dict[str, Any]] | None = None
    environments: Sequence[Any] | None = None  # which the reward process adds


class Reward:
    """One loaded reward function.

    Its parameters decide how it is called. With `solution_str` it is a verl reward, called once for
    each completion, and with `solution_strs` a batched verl reward. Any other Python function is
    called as in TRL. A symbol in a shared library is called once for each completion.
    """

    def __init__(self, reference: str, kwargs: dict[str, Any]) -> None:
        self.reference = reference
        self._is_native = is_library(reference)
        if self._is_native:
            self._function = load_native(reference, kwargs)
        else:
            self._function, kwargs = _instantiate(reference, load_function(reference), kwargs)
        self._kwargs = kwargs
        self._named, self._has_var_kwargs = _parameters(self._function)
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
        reads_others = self._has_var_kwargs and _reads_kwargs(self._function)
        if self._is_native or (reads_others and self._standard_names is TRL_ARGUMENTS):
            return None
        if self._standard_names is TRL_ARGUMENTS:
            return [*self._named]
        extra = ["extra_info"] if reads_others or self._standard_names[3] in self._named else []
        return [*self._named, "data_source", "reward_model", "ground_truth", *extra]

    def summary(self) -> dict[str, Any]:
        """Describes the reward to the parent process, which does not import it. `given` lists the
        arguments that cohort supplies, and `needs` those that must come from columns."""
        may_be_supplied = self._is_native or is_decorated(self._function)
        needed = (
            []
            if may_be_supplied
            else _required(self._named, [*self._standard_names, *self._kwargs])
        )
        return {
            "takes_one": self.takes_one,
            "is_async": _is_async(self._function),
            "given": self._standard_names,
            "needs": needed,
            "columns": self._columns,
            "needs_ground_truth": self._standard_names is not TRL_ARGUMENTS
            and self._standard_names[2] in self._named,
            "digest": digest_of(self.reference),
        }

    def call(self, inputs: RewardInput, result: CallResult) -> Any:
        """Calls the reward, and returns its unchecked value, which may be awaitable. What it logs
        goes into `result`."""
        if self._is_native:
            step = inputs.state["global_step"]
            return self._function(
                inputs.prompt_text, inputs.texts[0], inputs.ids[0], inputs.row, step
            )
        arguments = (
            _trl_arguments(inputs, result)
            if self._standard_names is TRL_ARGUMENTS
            else self._verl_arguments(inputs)
        )
        chosen = dict(arguments) if self._has_var_kwargs else {}
        find_argument, find_column = column_finder(arguments), column_finder(inputs.row)
        for name in self._named:
            if (found := find_argument(name)) is not None:
                chosen[name] = arguments[found]
        for name in _required(self._named, [*chosen, *self._kwargs]):  # a column, in verl's form
            if (found := find_column(name)) is not None:
                values = _repeat(inputs.row[found], len(inputs.texts))
                chosen[name] = values[0] if self.takes_one else values
        return self._function(**{**chosen, **self._kwargs})

    def _verl_arguments(self, inputs: RewardInput) -> dict[str, Any]:
        find = column_finder(inputs.row)
        names = "data_source", "reward_model", "ground_truth", "extra_info"
        row = {name: inputs.row[find(name)] for name in names if find(name) is not None}
        model = _as_dict(row.get("reward_model"))
        holder = model if isinstance(model, dict) and "ground_truth" in model else row
        if "ground_truth" not in holder and self._standard_names[2] in self._named:
            raise KeyError("the row has neither reward_model.ground_truth nor ground_truth")
        count = len(inputs.texts)
        lists = [
            _repeat(row.get("data_source"), count),
            inputs.texts,
            _repeat(holder.get("ground_truth"), count),
            _repeat(_as_dict(row.get("extra_info")) or {}, count),
        ]
        return dict(
            zip(self._standard_names, [values[0] for values in lists] if self.takes_one else lists)
        )


def _as_dict(value: Any) -> Any:
    """Reads a dict that a file holds as text: in JSON, or as pandas writes it to a CSV file."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                if isinstance(parsed := parse(value), dict):
                    return parsed
    return value


def _repeat(value: Any, count: int) -> list[Any]:
    """Returns `count` deep copies, one for each completion, as a reward may change its
    arguments."""
    return [copy.deepcopy(value) for _ in range(count)]


def _trl_arguments(inputs: RewardInput, result: CallResult) -> dict[str, Any]:
    count = len(inputs.texts)
    is_chat = not isinstance(inputs.prompt, str)
    left_out = ("prompt", "completion")
    arguments = {
        **{
            name: _repeat(value, count)
            for name, value in inputs.row.items()
            if name not in left_out
        },
        "prompts": _repeat(inputs.prompt, count),
        "completions": [
            [{"role": "assistant", "content": t}] if is_chat else t for t in inputs.texts
        ],
        "completion_ids": inputs.ids,
        "trainer_state": SimpleNamespace(**inputs.state),
        "log_metric": result.log_metric,
        "log_extra": result.log_extra,
    }
    if inputs.episodes is not None:
        arguments["prompts"] = [episode["prompt"] for episode in inputs.episodes]
        arguments["completions"] = [episode["messages"] for episode in inputs.episodes]
    if inputs.environments is not None:
        arguments["environments"] = inputs.environments
    return arguments


def _parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Returns a function's named parameters, and whether it takes **kwargs."""
    every = parameters_of(function).values()
    named = {p.name: p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in every)


def _reads_kwargs(function: Any) -> bool:
    """Whether a function may use its **kwargs, judging by its bytecode. Most rewards declare it
    only because TRL passes every column, and need not be sent those columns."""
    if isinstance(function, functools.partial):
        return _reads_kwargs(function.func)
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    if code is None or is_decorated(function) or {"locals", "vars", "eval"} & {*code.co_names}:
        return True
    name = next(p.name for p in parameters_of(function).values() if p.kind is p.VAR_KEYWORD)
    operands = (instruction.argval for instruction in dis.get_instructions(code))
    return name in code.co_cellvars or any(
        name in (operand if isinstance(operand, tuple) else [operand]) for operand in operands
    )


def _required(named: dict[str, inspect.Parameter], given: list[str]) -> list[str]:
    """Returns the parameters that have no default and are not in `given`."""
    return [name for name, p in named.items() if p.default is p.empty and name not in given]


def _is_async(function: Any) -> bool:
    if isinstance(function, functools.partial):
        return _is_async(function.func)
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _instantiate(
    reference: str, function: Callable[..., Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """If `function` is a class or a factory, calls it with `kwargs` to make the reward.

    A factory is a synchronous function that needs nothing but `kwargs`, and takes neither **kwargs
    nor an argument of TRL or verl. Returns the reward, and the kwargs still to pass on each call.
    """
    if not inspect.isclass(function):
        named, has_var_kwargs = _parameters(function)
        sees_completions = has_var_kwargs or named.keys() & {
            *TRL_ARGUMENTS,
            *VERL_ARGUMENTS,
            *VERL_BATCH_ARGUMENTS,
        }
        if sees_completions or _required(named, [*kwargs]) or _is_async(function):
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
