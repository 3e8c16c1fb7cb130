"""What the text worker and a process that runs users' code say to each other.

The text worker sends a Setup, then jobs with their numbers, and None at the end. The process
answers with a Loaded, and then with a CallResult for each job, in any order. Requests are pickles,
since a row may hold any object. Answers are JSON, which brings none of the user's classes along.
"""

from __future__ import annotations

import asyncio
import json
import pickle
from dataclasses import dataclass, field
from typing import Any, Literal, Union

SCRIPT = "<script>"  # in a reference, in place of a file
SCRIPT_ADDRESS = "COHORT_SCRIPT"  # the variable that names the socket at which a script listens
ROWS_TIMEOUT_S = 1800
STATE_TIMEOUT_S = 600
TOWER_TIMEOUT_S = 1800  # for the first job, which loads it
KEY_IS_MODEL = "key-is-model"  # the API key of a client that has its real one in a request's model

# Where a job can run: in any reward process, in the one that holds the reward models, in the one
# that holds the loss, in that of the vision tower, or in the script.
Place = Literal["workers", "models", "loss", "tower", "script"]
Row = dict[str, Any]
EpisodeKey = tuple[int, int]  # its group and member


def is_of_script(reference: str | None) -> bool:
    return reference is not None and reference.startswith(f"{SCRIPT}:")


def verifiers_id(environment: str | None) -> str | None:
    source, _, name = (environment or "").partition(":")
    return name if source == "verifiers" else None


class ScriptRow(Row):
    """The plain values of a row that the script holds. There a job gets the row itself."""

    key: tuple[bool, int]  # whether it is held out, and then its index, or else its group


@dataclass
class Signature:
    """The arguments that a function takes."""

    named: list[str]
    required: list[str]
    takes_all: bool

    def select(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {n: value for n, value in arguments.items() if self.takes_all or n in self.named}


@dataclass
class LossSetup:
    function: str
    kwargs: dict[str, Any]
    grpo: dict[str, Any]


@dataclass
class Setup:
    rewards: dict[int, tuple[str, dict[str, Any]]]  # by index: the reference, and the kwargs
    tools: list[str] = field(default_factory=list)
    environment: str | None = None
    agent: str | None = None
    folders: list[str] = field(default_factory=list)  # to add to sys.path
    copies: str = ""  # the folder of frozen_sources
    environment_kwargs: dict[str, Any] = field(default_factory=dict)
    threads: int = 1  # for episodes' blocking calls
    loss: LossSetup | None = None

    @property
    def episode_references(self) -> list[str]:
        return [each for each in (self.environment, self.agent, *self.tools) if each]


@dataclass
class RewardSummary:
    """What the text worker knows of a reward, which it does not import."""

    takes_one: bool  # completion, rather than a list of them
    is_async: bool
    given: list[str]  # the arguments that cohort supplies
    needs: list[str]  # those that must come from columns
    columns: list[str] | None  # that it may read, or None for all
    needs_ground_truth: bool
    digest: str
    has_state: bool


@dataclass
class Loaded:
    rewards: list[dict[str, Any]] = field(default_factory=list)  # RewardSummary's, as in the Setup
    code_digest: str = ""  # of the user's files that loading has imported
    refusal: str | None = None
    loss_name: str = ""
    loss_signature: dict[str, Any] = field(default_factory=dict)  # a Signature's


@dataclass
class Case:
    """One completion, as a reward gets it."""

    prompt: Any  # text or messages
    prompt_text: str
    row: Row
    text: str
    ids: list[int]
    episode: EpisodeKey | None = None
    messages: list[Any] | None = None  # of that episode, after the prompt


@dataclass
class RewardJob:
    reward: int
    name: str
    cases: list[Case]
    state: dict[str, Any]  # the attributes of trainer_state
    seed: tuple[int, ...]
    timeout_s: float
    can_share: bool  # its process, with other async calls

    @property
    def subject(self) -> str:
        return f"The reward {self.name}"

    @property
    def late(self) -> str:
        return f"ran past its timeout_s of {self.timeout_s:g}"


@dataclass
class EpisodeJob:
    """A call of a method of episodes.Episode."""

    episode: EpisodeKey
    seed: tuple[object, ...]
    method: str
    arguments: dict[str, Any]
    timeout_s: float
    can_share = True

    @property
    def subject(self) -> str:
        if self.method == "use_tool":
            return f"The tool {self.arguments['name']:.100}"
        return f"The environment's {self.method}"

    @property
    def late(self) -> str:
        return f"ran past rollout.tool_timeout_s, which is {self.timeout_s:g}"


@dataclass
class RowsJob:
    """A call of a method of the script's rows, in cohort.api.rows."""

    is_held_out: bool
    method: str
    arguments: dict[str, Any]
    timeout_s = ROWS_TIMEOUT_S
    can_share = True
    subject = "The data set"
    late = f"gave no row for {ROWS_TIMEOUT_S} seconds"


@dataclass
class LossJob:
    name: str
    positions: list[list[int]]  # of each completion's tokens in the loss
    values: dict[str, list[float]]  # of all those tokens, by the name of their tensor
    arguments: dict[str, Any]  # the others
    seed: tuple[object, ...]
    timeout_s: float
    can_share = False

    @property
    def subject(self) -> str:
        return f"The loss {self.name}"

    @property
    def late(self) -> str:
        return f"ran past timeout_s, which is {self.timeout_s:g}"


@dataclass
class StateJob:
    """Has the objects in one place load these states, or else return theirs."""

    place: Place
    seed: int
    rewards: dict[int, str | None] = field(default_factory=dict)  # by index
    environments: list[str] | None = None  # of each one, if they have a state
    loads: bool = True
    timeout_s = STATE_TIMEOUT_S
    can_share = True
    subject = "The state_dict or load_state_dict of a reward or the environment"
    late = f"took over {STATE_TIMEOUT_S} seconds"

    def for_gathering(self) -> StateJob:
        environments: list[str] | None = None if self.environments is None else []
        return StateJob(self.place, self.seed, dict.fromkeys(self.rewards), environments, False)


@dataclass(frozen=True)
class TowerSetup:
    folder: str
    processor_kwargs: str  # JSON
    may_use_gpu: bool
    is_fp32: bool


@dataclass
class TowerJob:
    """A call of a function of cohort.processes.tower."""

    setup: TowerSetup
    function: str
    arguments: dict[str, Any]
    timeout_s = TOWER_TIMEOUT_S
    can_share = False
    subject = "The vision tower"
    late = f"took over {TOWER_TIMEOUT_S} seconds for an image"


Job = Union[RewardJob, EpisodeJob, RowsJob, LossJob, StateJob, TowerJob]


def count_of(job: Job) -> int:
    """The scores in its result."""
    return len(job.cases) if isinstance(job, RewardJob) else 1


def request_frame(request: Setup | tuple[int, Job] | None) -> bytes:
    return _frame(pickle.dumps(request, protocol=4))


def answer_frame(answer: object) -> bytes:
    return _frame(json.dumps(answer, default=vars).encode())


def _frame(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data


async def read_frame(reader: asyncio.StreamReader) -> bytes | None:
    """Returns None once the other side has gone. Each side limits its own waits."""
    try:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(8), "little"))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
