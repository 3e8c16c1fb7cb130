"""Calls reward functions as TRL does, once per group."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cohort.errors import InputError, describe
from cohort.messages import RewardSource
from cohort.user_code import digest_of, file_of, load_function

GIVEN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state")
MAX_REWARD = 1e100  # its square, summed over a batch, is still finite

# One loop for the whole run, since async clients stay bound to the loop that first used them.
_loop = asyncio.new_event_loop()


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that rewards use for a curriculum."""

    global_step: int  # steps finished
    max_steps: int
    epoch: float


class Reward:
    def __init__(self, source: RewardSource, columns: Iterable[str]) -> None:
        self._reference = source.function
        self._function = load_function(source.function)
        self.name = source.name or source.function.rpartition(":")[2]
        self.digest = digest_of(source.function)

        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._declared = {item.name for item in named}
        available = [*GIVEN_ARGUMENTS, *columns]
        for item in named:
            if item.default is item.empty and item.name not in available:
                raise InputError(
                    f"{source.function} needs the argument {item.name}, but rewards get only "
                    f"{', '.join(map(str, available))}."
                )

    def score(self, arguments: dict[str, Any], place: str) -> list[float | None]:
        """Returns a finite number or None for each completion."""
        count = len(arguments["completions"])
        if not self._takes_all:
            arguments = {name: arguments[name] for name in arguments.keys() & self._declared}
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = _loop.run_until_complete(_await(result))
            if inspect.isgenerator(result):
                result = [value for _, value in zip(range(count + 1), result, strict=False)]
        except (Exception, SystemExit) as error:
            cause = describe(error, file_of(self._reference))
            raise InputError(
                f"The reward {self._reference} failed on {place} ({cause}); mend the function, "
                "with the traceback in logs/text-worker.log."
            ) from error
        try:
            if isinstance(result, (str, bytes, Mapping, set)) or len(result) != count:
                raise TypeError(result)
            return [_number(value) for value in result]
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"The reward {self._reference} returned {result!r:.120} for {place}, but it must "
                f"return a list of {count}, with a finite number or None for each completion."
            ) from error


def load_rewards(sources: list[RewardSource], columns: Iterable[str]) -> list[Reward]:
    rewards = [Reward(source, columns) for source in sources]
    names = [reward.name for reward in rewards]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise InputError(f"Two rewards are named {name}; set rewards.{index}.name.")
    return rewards


async def _await(result: Awaitable[Any]) -> Any:
    return await result


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, (str, bytes)) or abs(float(value)) > MAX_REWARD:
        raise ValueError(value)
    return None if math.isnan(value) else float(value)  # TRL reads NaN as None too
