"""The text worker's part of comm/protocol/, under the same names."""

import dataclasses
from dataclasses import dataclass, field
from types import UnionType
from typing import Any

import msgpack

from cohort.errors import InputError

MAX_MESSAGE_BYTES = 1 << 31


@dataclass
class Image:
    digest: str
    first: int
    length: int
    columns: int
    features: list[bytes] = field(default_factory=list)


@dataclass
class Prompt:
    group: int
    row: int
    ids: list[int]
    experts: bytes = b""
    images: list[Image] = field(default_factory=list)


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    entropy: float = 0.0
    stopped: bool = False
    prompt: list[int] = field(default_factory=list)
    part: int = 0
    experts: bytes = b""
    prompt_experts: bytes = b""
    token_advantages: list[float] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)


@dataclass
class Group:
    prompt: Prompt
    completions: list[Completion]
    advantages: list[float]
    weight: float


@dataclass
class EpisodeOptions:
    tools: list[str] = field(default_factory=list)
    environment: str | None = None
    agent: str | None = None
    max_turns: int | None = None
    tool_timeout_s: float = 60
    tool_parser: str | None = None
    tool_threads: int = 1
    environment_kwargs: str = "{}"

    @property
    def is_on(self) -> bool:
        return bool(self.tools or self.takes_rows)

    @property
    def takes_rows(self) -> bool:
        """Whether users' code gets whole rows, and may make the prompt itself."""
        return bool(self.environment or self.agent)

    @property
    def has_tasks(self) -> bool:
        """Whether the environment is one of verifiers, which has rows of its own."""
        return (self.environment or "").startswith("verifiers:")


@dataclass
class TurnOptions:
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    temperature: float | None = None
    seed: int | None = None


@dataclass
class MaskedText:
    text: str
    tokens: int
    mask: bool


@dataclass
class Transcript:
    prompt: str = ""
    completion: str = ""
    messages: str = "[]"
    turns: int = 0
    has_tools: bool = False
    calls: int = 0
    failed_calls: int = 0
    error: str | None = None


@dataclass
class RewardSource:
    function: str
    name: str | None
    kwargs: str
    timeout_s: float
    model: str | None = None
    device: str = "cpu"


@dataclass
class RewardOptions:
    sources: list[RewardSource]
    workers: int
    python: str | None


@dataclass
class DataSource:
    path: str
    name: str | None
    split: str | None
    revision: str | None = None
    weight: float | None = None


@dataclass
class DataOptions:
    train: list[DataSource]
    eval: list[DataSource]
    map: str | None
    prompt_column: str
    chat: bool | None
    system_prompt: str | None
    chat_template: str | None
    chat_template_kwargs: str
    shuffle: bool
    max_prompt_tokens: int
    max_eval_rows: int | None
    filter: str | None = None
    curriculum: str | None = None
    curriculum_kwargs: str = "{}"
    image_column: str | None = None
    processor_kwargs: str = "{}"


@dataclass
class Schedule:
    seed: int
    steps: int
    epochs: float | None
    prompts_per_step: int
    max_completion_length: int
    num_generations: int
    updates: int | None = None
    updates_per_step: int = 1


@dataclass
class RewardFault:
    reward: int
    first: int
    end: int
    summary: str
    traceback: str
    lost_process: bool = False


@dataclass
class LoggedMetric:
    name: str
    value: float


@dataclass
class StillWorking:
    pass


@dataclass
class Hello:
    name: str
    protocol: int = 15


@dataclass
class Failure:
    bad_input: bool
    text: str
    cannot_save: bool = False
    non_finite_version: int | None = None


@dataclass
class OpenLog:
    file: str


@dataclass
class Save:
    folder: str
    version: int
    probe: list[int]


@dataclass
class Saved:
    checksum: str = ""
    passed_probe: bool = False
    error: str | None = None


@dataclass
class Stop:
    pass


@dataclass
class FindModel:
    path: str
    weights: bool
    revision: str | None = None
    base: str | None = None
    commit: str = ""
    key: str = "model.path"


@dataclass
class ModelFound:
    folder: str
    base: str
    adapter: str | None
    revision: str


@dataclass
class LossSource:
    function: str
    kwargs: str
    grpo: str
    timeout_s: float


@dataclass
class WarmupSource:
    data: list[DataSource]
    max_tokens: int


@dataclass
class TowerOptions:
    placeholder: int
    may_use_gpu: bool
    is_fp32: bool


@dataclass
class Prepare:
    model: ModelFound
    embedding_rows: int
    data: DataOptions
    prompt_limit: str
    rewards: RewardOptions
    schedule: Schedule
    resumes: bool = False
    stop: list[str] = field(default_factory=list)
    is_wrapped: bool = False
    episodes: EpisodeOptions = field(default_factory=EpisodeOptions)
    eos_ids: list[int] = field(default_factory=list)
    serves: bool = False
    advantage: str | None = None
    teacher: ModelFound | None = None
    loss: LossSource | None = None
    warmup: WarmupSource | None = None
    tower: TowerOptions | None = None
    loggers: list[str] = field(default_factory=list)

    @property
    def refuses_images(self) -> bool:
        return self.is_wrapped and not self.tower


@dataclass
class TextDigests:
    tokenizer: str
    train: str
    eval: str
    reward_models: str
    reward_code: str
    other_code: str
    warmup: str


@dataclass
class Prepared:
    vocab_size: int
    eos_ids: list[int]
    rows: int
    steps: int
    eval_prompts: list[Prompt]
    warnings: list[str]
    reward_names: list[str]
    data_digest: str
    tokenizer_digests: list[str]
    reward_digests: list[str]
    prompt_lengths: list[int]
    token_bytes: list[bytes]
    example_turns: list[MaskedText]
    digests: TextDigests
    loss_arguments: list[str]
    keeps_state: bool
    scores_in_order: bool
    example_demonstration: list[MaskedText]
    longest_demonstration: int


@dataclass
class FetchPrompts:
    cursor: int
    first_group: int
    count: int
    step: int = 0
    trained_groups: int = 0


@dataclass
class PromptsFetched:
    prompts: list[Prompt]
    cursor: int


@dataclass
class EncodeImages:
    prompt: Prompt


@dataclass
class ImagesEncoded:
    group: int
    images: list[Image]


@dataclass
class FetchEvalPrompts:
    of_script: bool


@dataclass
class EvalPromptsFetched:
    prompts: list[Prompt]


@dataclass
class FetchExample:
    completions: list[str]


@dataclass
class ExampleFetched:
    prompt: Prompt
    completions: list[list[int]]


@dataclass
class Score:
    step: int
    group: int
    row: int
    completions: list[list[int]]
    prompt: list[int] = field(default_factory=list)
    joins_next: bool = False


@dataclass
class Scored:
    group: int
    prompt: str
    question: str
    data_source: str | None
    completions: list[str]
    rewards: list[list[float | None]] = field(default_factory=list)
    faults: list[RewardFault] = field(default_factory=list)
    metrics: list[LoggedMetric] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    seconds: float = 0
    transcripts: list[Transcript] = field(default_factory=list)
    columns: str = "{}"
    thumbnails: list[str] = field(default_factory=list)


@dataclass
class ComputeAdvantages:
    step: int
    rewards: list[list[float | None]]
    scores: list[list[list[float | None]]]
    groups: list[Group]


@dataclass
class AdvantagesComputed:
    step: int
    advantages: list[list[float]]
    token_advantages: list[list[list[float]]]


@dataclass
class LossRow:
    group: int
    row: int
    positions: list[int]


@dataclass
class ComputeLoss:
    completions: list[LossRow]
    values: dict[str, list[float]]
    step: int
    rank: str


@dataclass
class MetricSum:
    name: str
    sum: float
    count: float


@dataclass
class LossComputed:
    rank: str
    losses: list[float]
    gradients: dict[str, list[float]]
    is_per_completion: bool
    metrics: list[MetricSum]


@dataclass
class GatherState:
    step: int
    cursor: int
    groups: list[int]
    rewards: list[list[float | None]]


@dataclass
class StateGathered:
    state: str


@dataclass
class RestoreState:
    state: str | None


@dataclass
class FetchDemonstrations:
    cursor: int
    count: int


@dataclass
class Demonstration:
    row: int
    prompt_ids: list[int]
    completion_ids: list[int]
    mask: list[bool]
    prompt: str = ""
    completion: str = ""
    images: list[Image] = field(default_factory=list)


@dataclass
class DemonstrationsFetched:
    demonstrations: list[Demonstration]
    cursor: int


@dataclass
class Play:
    group: int
    row: int
    members: int


@dataclass
class Played:
    group: int
    completions: list[Completion]


@dataclass
class SampleTurn:
    prompt: Prompt
    sequence: int
    history: list[int]
    options: TurnOptions


@dataclass
class TurnSampled:
    group: int
    sequence: int
    turn: Completion


@dataclass
class Serve:
    port: int
    model: str
    key: str | None
    filters: dict[str, float] = field(default_factory=dict)


@dataclass
class Serving:
    base_url: str
    key: str


Request = (
    OpenLog
    | Save
    | Stop
    | FindModel
    | Prepare
    | FetchPrompts
    | EncodeImages
    | FetchEvalPrompts
    | FetchExample
    | Score
    | ComputeAdvantages
    | ComputeLoss
    | GatherState
    | RestoreState
    | FetchDemonstrations
    | Play
    | TurnSampled
    | Serve
)
Answer = (
    Hello
    | StillWorking
    | Failure
    | Saved
    | ModelFound
    | Prepared
    | PromptsFetched
    | ImagesEncoded
    | EvalPromptsFetched
    | ExampleFetched
    | Scored
    | AdvantagesComputed
    | LossComputed
    | StateGathered
    | DemonstrationsFetched
    | Played
    | SampleTurn
    | Serving
)


def encode(message: Answer) -> bytes:
    parts = [type(message).__name__, message]
    data = bytes(msgpack.packb(parts, default=vars, unicode_errors="replace"))
    if len(data) >= MAX_MESSAGE_BYTES:  # which the socket would drop
        raise InputError(
            f"A {parts[0]} message is over the limit of 2 GiB. Use fewer prompts or completions, "
            "or smaller images."
        )
    return data


def decode(data: bytes) -> Request:
    name, fields = msgpack.unpackb(data)
    request: Request = _build({kind.__name__: kind for kind in Request.__args__}[name], fields)
    return request


def _build(kind: Any, value: Any) -> Any:
    if isinstance(kind, UnionType) and value is not None:
        kind = kind.__args__[0]  # the other is None
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        types = {item.name: item.type for item in dataclasses.fields(kind)}
        return kind(**{name: _build(types[name], item) for name, item in value.items()})
    if getattr(kind, "__origin__", None) is list and dataclasses.is_dataclass(kind.__args__[0]):
        return [_build(kind.__args__[0], item) for item in value]
    return value


def is_eval_group(group: int) -> bool:
    """Training numbers its groups from 0, and an evaluation's are below that."""
    return group < 0
