"""One episode's tokens and messages, and the requests for the model's turns."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from cohort.data.chats import Chat, as_plain_text, pictures_of
from cohort.data.encoder import Encoder, Tools, without_seams
from cohort.episodes.turn_format import TurnFormat
from cohort.episodes.turn_reader import Message
from cohort.images.parts import with_pictures
from cohort.images.tower import Tower
from cohort.messages import (
    Answer,
    Completion,
    Play,
    Prepare,
    Prompt,
    SampleTurn,
    Transcript,
    TurnOptions,
    TurnSampled,
)
from cohort.processes.episodes import MAX_TEXT
from cohort.processes.results import to_json_value

Send = Callable[[Answer], None]


class PromptTooLongError(ValueError):
    pass


class Policy:
    """The model as episodes see it: its format, its limits, and the way to its samplers."""

    def __init__(
        self, encoder: Encoder, request: Prepare, send: Send, tower: Tower | None = None
    ) -> None:
        self.tower = tower
        self.format = TurnFormat(encoder, request)
        self.max_prompt_tokens = request.data.max_prompt_tokens
        self.prompt_limit = request.prompt_limit
        self.max_completion_length = request.schedule.max_completion_length
        self.max_turns = request.episodes.max_turns
        self.system_prompt = request.data.system_prompt
        self.send = send
        self._awaited: dict[tuple[int, int], asyncio.Future[Completion]] = {}

    @property
    def awaits_turn(self) -> bool:
        return bool(self._awaited)

    def with_pictures(self, chat: Chat) -> Chat:
        """For messages of a tool or a client, which name no file."""
        return with_pictures(chat, []) if self.tower else chat

    async def measure(self, chat: Chat) -> None:
        """Comes before an episode is given these messages."""
        if self.tower:
            await self.tower.measure(pictures_of(chat))

    async def sample(self, request: SampleTurn) -> Completion:
        """It needs no timeout, as the coordinator limits the wait for a sampler."""
        turn = asyncio.get_running_loop().create_future()
        self._awaited[request.prompt.group, request.sequence] = turn
        self.send(request)
        result: Completion = await turn
        return result

    def receive(self, sampled: TurnSampled) -> None:
        self._awaited.pop((sampled.group, sampled.sequence)).set_result(sampled.turn)


@dataclass
class Part:
    """A conversation that has only grown, which makes one training row."""

    prompt: Chat
    tools: Tools
    format: TurnFormat
    tokens: Completion
    opening: str  # what the template has written of the model's next turn
    messages: Chat = field(default_factory=list)  # after the prompt
    turns: int = 0
    calls: int = 0
    failed_calls: int = 0


class Episode:
    """One member of a group. It has one part, unless an agent rewrites its history."""

    def __init__(self, policy: Policy, group: Play, member: int) -> None:
        self.member = member
        self.parts: list[Part] = []
        self.error: str | None = None  # why it failed
        self.policy = policy
        self.group = group

    @property
    def turns(self) -> int:
        return sum(part.turns for part in self.parts)

    @property
    def has_turns_left(self) -> bool:
        return self.turns != self.policy.max_turns

    @property
    def room(self) -> int:
        """The tokens that are left for turns and results, in all parts together."""
        used = sum(len(part.tokens.ids) for part in self.parts)
        return self.policy.max_completion_length - used

    def begin(self, prompt: Chat, tools: Tools, form: TurnFormat, is_prefill: bool) -> Part:
        """Begins a part. Raises ValueError for a prompt that the model cannot be given."""
        policy = self.policy
        form.check_tools(tools)
        text = form.encoder.render_prompt(as_plain_text(prompt), tools, is_prefill)
        ids = form.encoder.encode(text, policy.max_prompt_tokens, pictures=pictures_of(prompt))
        if ids is None:
            self.cut_off()
            raise PromptTooLongError(
                f"the prompt is over {policy.max_prompt_tokens} tokens, which is "
                f"{policy.prompt_limit}"
            )
        tokens = Completion(prompt=ids, part=len(self.parts))
        opening = form.opening_of(text, is_prefill)
        self.parts.append(Part(without_seams(prompt), tools, form, tokens, opening))
        return self.parts[-1]

    def append(self, part: Part, messages: Chat) -> bool:
        """Adds what follows the model's turn. If that leaves no room for another, the episode is
        cut off, and this returns False."""
        if any(len(str(message.get("content"))) > MAX_TEXT for message in messages):
            self.cut_off()
            return False
        text = part.format.render_between_turns([*map(part.format.as_text, messages)])
        # The text begins with an EOS, which is needed only after a turn that has none of its own.
        skipped = 1 if part.tokens.ids[-1] in part.format.eos_ids else 0
        ids = part.format.encoder.encode(text, self.room + skipped, pictures=pictures_of(messages))
        if ids is None:
            self.cut_off()
            return False
        _extend_by_given(part.tokens, ids[skipped:])
        part.messages += messages
        part.opening = part.format.opening_of(text)
        return self.room > 0

    def start_call(self, part: Part, name: str | None) -> bool:
        """Writes the start of a call into the model's next turn. Returns as `append` does."""
        text = part.format.start_of_call(part.opening, name)
        ids = part.format.encoder.encode(text, self.room - 1)
        if ids is None:
            self.cut_off()
            return False
        if part.tokens.ids:
            _extend_by_given(part.tokens, ids)
        else:
            part.tokens.prompt += ids
        part.opening += text
        return True

    def cut_off(self) -> None:
        """Counts the episode as one that ran out of tokens."""
        if self.parts and not self.parts[-1].tokens.ids:  # its turn was never sampled
            self.parts.pop()
        for part in self.parts:
            part.tokens.stopped = False

    async def sample(
        self, part: Part, options: TurnOptions, tools: Tools
    ) -> tuple[Message, Completion]:
        """Adds the model's next turn, which may call `tools`, and returns it as a message and as
        tokens. The episode must have room and turns left."""
        group = self.group
        options = replace(options, max_tokens=min(options.max_tokens or self.room, self.room))
        sequence = self.member + part.tokens.part * group.members
        await self._encode_images(part)
        prompt = Prompt(group.group, group.row, part.tokens.prompt, images=part.tokens.images)
        turn = await self.policy.sample(SampleTurn(prompt, sequence, part.tokens.ids, options))
        if not turn.ids:
            self.cut_off()
            raise PromptTooLongError(
                f"the KV cache has no room for {len(prompt.ids + part.tokens.ids)} tokens; raise "
                "rollout.memory_fraction, or give the run more memory"
            )
        part.turns += 1
        _extend(part.tokens, turn)
        message, is_malformed = part.format.parse(turn, part.opening, tools)
        part.calls += is_malformed
        part.failed_calls += is_malformed
        part.messages.append(message)
        return message, turn

    async def _encode_images(self, part: Part) -> None:
        tower, tokens = self.policy.tower, part.tokens
        if tower and (pictures := pictures_of(part.prompt + part.messages)):
            sampled = zip(tokens.ids, tokens.mask, strict=True)
            given = tokens.prompt + [-1 if is_sampled else id for id, is_sampled in sampled]
            tokens.images = await tower.encode(tower.locate(given, pictures), pictures)

    def completions(self) -> list[Completion]:
        return [part.tokens for part in self.parts] or [Completion(stopped=True)]

    def transcripts(self) -> list[Transcript]:
        """One for each of `completions()`."""
        return [
            Transcript(
                part.format.decode(part.tokens.prompt),
                part.format.decode(part.tokens.ids, skips_special=True),
                json.dumps(to_json_value(part.messages), ensure_ascii=False),
                part.turns,
                bool(part.tools),
                part.calls,
                part.failed_calls,
                self.error,
            )
            for part in self.parts
        ] or [Transcript(error=self.error)]


def _extend_by_given(tokens: Completion, ids: list[int]) -> None:
    """Adds ids that the model has not sampled."""
    count = len(ids)
    _extend(tokens, Completion(ids, [0.0] * count, tokens.versions[-1:] * count, [False] * count))


def _extend(tokens: Completion, more: Completion) -> None:
    tokens.ids = tokens.ids + more.ids  # a new list, as a request may still hold the old one
    tokens.logprobs += more.logprobs
    tokens.versions += more.versions
    tokens.mask += more.mask
    # A turn has those of the whole sequence, whose start may have been computed anew.
    tokens.experts += more.experts[len(tokens.experts) :]
    tokens.prompt_experts = tokens.prompt_experts or more.prompt_experts
    tokens.entropy += more.entropy
    tokens.stopped = more.stopped
