"""Loads one reward, and calls it as its signature asks: as TRL does, as verl does, or through C."""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from cohort.errors import InputError, describe
from cohort.rewards.native import load_native
from cohort.rewards.results import Report
from cohort.user_code import (
    column_finder,
    digest_of,
    file_of,
    is_decorated,
    is_library,
    load_function,
    parameters_of,
)

TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_PLURAL = tuple(f"{name}s" for name in VERL)


@dataclass
class Case:
    """Some completions of one prompt."""

    prompt: Any  # text or messages
    prompt_text: str
    row: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    state: dict[str, Any]


class Reward:
    def __init__(self, reference: str, kwargs: dict[str, Any]) -> None:
        self.reference = reference
        self._is_native = is_library(reference)
        if self._is_native:
            self._function = load_native(reference, kwargs)
        else:
            self._function, kwargs = _make(reference, load_function(reference), kwargs)
        self._kwargs = kwargs
        self._named, self._takes_all = _parameters(self._function)
        is_plural = "solution_strs" in self._named
        self._given = VERL if "solution_str" in self._named else VERL_PLURAL if is_plural else TRL
        self.takes_one = self._is_native or self._given is VERL
        self._columns = self._asked_columns()
        unknown = kwargs.keys() - self._named.keys()
        if unknown and not self._takes_all and not self._is_native:
            raise InputError(
                f"{reference} takes no argument {min(unknown)}; remove it from kwargs."
            )

    def _asked_columns(self) -> list[str] | None:
        """None stands for all."""
        reads_others = self._takes_all and _reads_kwargs(self._function)
        if self._is_native or (reads_others and self._given is TRL):
            return None
        if self._given is TRL:
            return [*self._named]
        extra = ["extra_info"] if reads_others or self._given[3] in self._named else []
        return [*self._named, "data_source", "reward_model", "ground_truth", *extra]

    def summary(self) -> dict[str, Any]:
        may_be_supplied = self._is_native or is_decorated(self._function)
        needed = [] if may_be_supplied else _required(self._named, [*self._given, *self._kwargs])
        return {
            "takes_one": self.takes_one,
            "is_async": _is_async(self._function),
            "given": self._given,
            "needs": needed,
            "columns": self._columns,
            "needs_ground_truth": self._given is not TRL and self._given[2] in self._named,
            "digest": digest_of(self.reference),
        }

    def call(self, case: Case, report: Report) -> Any:
        if self._is_native:
            step = case.state["global_step"]
            return self._function(case.prompt_text, case.texts[0], case.ids[0], case.row, step)
        arguments = _trl_arguments(case, report) if self._given is TRL else self._as_verl(case)
        chosen = dict(arguments) if self._takes_all else {}
        find_argument, find_column = column_finder(arguments), column_finder(case.row)
        for name in self._named:
            if (found := find_argument(name)) is not None:
                chosen[name] = arguments[found]
        for name in _required(self._named, [*chosen, *self._kwargs]):  # a column, in verl's form
            if (found := find_column(name)) is not None:
                values = _repeat(case.row[found], len(case.texts))
                chosen[name] = values[0] if self.takes_one else values
        return self._function(**{**chosen, **self._kwargs})

    def _as_verl(self, case: Case) -> dict[str, Any]:
        row = case.row
        model = row.get("reward_model")
        if isinstance(model, str):  # as a CSV file holds it
            with contextlib.suppress(ValueError):
                model = json.loads(model)
        holder = model if isinstance(model, dict) and "ground_truth" in model else row
        if "ground_truth" not in holder and self._given[2] in self._named:
            raise KeyError("the row has neither reward_model.ground_truth nor ground_truth")
        count = len(case.texts)
        lists = [
            _repeat(row.get("data_source"), count),
            case.texts,
            _repeat(holder.get("ground_truth"), count),
            _repeat(row.get("extra_info") or {}, count),
        ]
        return dict(zip(self._given, [values[0] for values in lists] if self.takes_one else lists))


def _repeat(value: Any, count: int) -> list[Any]:
    """Each completion has its own, as a reward may change it."""
    return [copy.deepcopy(value) for _ in range(count)]


def _trl_arguments(case: Case, report: Report) -> dict[str, Any]:
    count = len(case.texts)
    is_chat = not isinstance(case.prompt, str)
    left_out = ("prompt", "completion")
    return {
        **{name: _repeat(value, count) for name, value in case.row.items() if name not in left_out},
        "prompts": _repeat(case.prompt, count),
        "completions": [
            [{"role": "assistant", "content": t}] if is_chat else t for t in case.texts
        ],
        "completion_ids": case.ids,
        "trainer_state": SimpleNamespace(**case.state),
        "log_metric": report.log_metric,
        "log_extra": report.log_extra,
    }


def _parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named ones, and whether there is **kwargs."""
    every = parameters_of(function).values()
    named = {p.name: p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in every)


def _reads_kwargs(function: Any) -> bool:
    """Most rewards declare **kwargs only because TRL passes every column."""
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
    return [name for name, p in named.items() if p.default is p.empty and name not in given]


def _is_async(function: Any) -> bool:
    if isinstance(function, functools.partial):
        return _is_async(function.func)
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _make(
    reference: str, function: Callable[..., Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Calls a class or a factory. Returns the reward, and the kwargs that are left for it."""
    if not inspect.isclass(function):
        named, takes_all = _parameters(function)
        sees_completions = takes_all or named.keys() & {*TRL, *VERL, *VERL_PLURAL}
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
