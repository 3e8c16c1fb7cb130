"""Plays groups of episodes, each as a coroutine of its own, and has them scored."""

import asyncio
import json
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from cohort import waiting
from cohort.data.chats import Chat, as_plain_text, ends_with_prefill, words_of
from cohort.data.encoder import Tools
from cohort.data.prompts import Rendered
from cohort.data.spool import Spool
from cohort.digests import digest_of_parts
from cohort.episodes.chat_completions import ChatCompletions
from cohort.episodes.episode import Episode, Part, Policy
from cohort.episodes.turn_reader import Message
from cohort.errors import InputError
from cohort.messages import EpisodeOptions, Play, Played, Prepare, RewardFault, Scored, TurnOptions
from cohort.processes import states
from cohort.processes.episodes import CLOSE_TIMEOUT_S
from cohort.processes.jobs import Case, EpisodeJob, EpisodeKey, verifiers_id
from cohort.processes.pool import Pool
from cohort.processes.process import Process
from cohort.processes.results import CallResult
from cohort.processes.tools import ListResult
from cohort.rewards.scorer import Group, Scorer

START_TIMEOUT_S = 600  # to make the first environment, and to import what describes the tools
MAX_LOGGED_ERRORS = 100  # different ones; a model's wrong calls never run out

log = logging.getLogger(__name__)


class EpisodeError(Exception):
    """An episode cannot go on, and has no reward. Its arguments are the cause and a traceback."""


@dataclass
class _Member:
    """An episode, and what has come of it."""

    episode: Episode
    calls: "_Calls"
    own_reward: CallResult | None = None
    traceback: str = ""  # of the episode's error
    has_lost_process: bool = False


@dataclass
class _Calls:
    """One episode's calls of users' code, which are the methods of processes.episodes.Episode."""

    pool: Pool
    home: Process
    key: EpisodeKey
    seed: tuple[object, ...]
    timeout_s: float

    async def answer(self, method: str, **arguments: Any) -> CallResult:
        job = EpisodeJob(self.key, self.seed, method, arguments, self.timeout_s)
        return await self.pool.call(job, self.home)

    async def value(self, method: str, **arguments: Any) -> Any:
        """Calls a method of the environment. Raises EpisodeError if that fails."""
        return _value_of(await self.answer(method, **arguments), method)

    async def forget(self, episodes: int) -> None:
        """Ends all episodes of its group."""
        await replace(self, timeout_s=episodes * CLOSE_TIMEOUT_S).answer("forget")
        self.pool.count_episodes(self.home, held=-episodes)


def _value_of(answer: CallResult, subject: str) -> Any:
    if answer.failure:
        [(_, _, what, traceback)] = answer.faults
        raise EpisodeError(f"{subject} {what}", traceback)
    return answer.value


async def _ask_at_start(
    pool: Pool, options: EpisodeOptions, *methods: tuple[str, dict[str, Any]]
) -> Any:
    """Calls methods of an episode that is never played, and returns the value of the last."""
    home = await pool.take_home(1)
    calls = _Calls(pool, home, (-1, 0), (), START_TIMEOUT_S)
    try:
        for method, arguments in methods:
            value = _value_of(
                await calls.answer(method, **arguments), options.environment or "A tool"
            )
    except EpisodeError as error:
        raise InputError(f"{error.args[0]}.") from error
    pool.count_episodes(home, playing=-1)
    await calls.forget(1)
    return value


def tasks_of_verifiers(pool: Pool, options: EpisodeOptions, is_held_out: bool) -> Spool:
    """A row for each task, which stays in the reward processes."""
    digests = waiting.wait(
        _ask_at_start(pool, options, ("list_tasks", {"is_held_out": is_held_out}))
    )
    rows = (
        json.dumps({"task": n, "is_held_out": is_held_out}).encode() for n in range(len(digests))
    )
    table = Spool(f"{options.environment}, task ", enumerate(rows), json.loads)
    table.digest = digest_of_parts(digests)
    return table


def _for_rewards(message: Message) -> Message:
    content = message["content"]
    return message | {"content": content.items} if isinstance(content, ListResult) else message


class Player:
    def __init__(self, request: Prepare, scorer: Scorer, policy: Policy) -> None:
        """Waits for a reward process to describe the tools and the environment."""
        self._options = options = request.episodes
        self._seed = request.schedule.seed
        self._scorer = scorer
        self._pool = scorer.pool
        self._policy = policy
        self._groups: dict[int, list[_Member]] = {}  # played, but not yet scored
        self._logged_errors: set[str] = set()  # of tools

        description = waiting.wait(self._describe())
        self.tools: Tools = description["tools"]
        self.digest: str = description["digest"]
        self._hooks: list[str] = description["hooks"]
        self.has_state = {*states.METHODS} <= {*self._hooks}
        names = [tool["function"]["name"] for tool in self.tools]
        if repeated := [name for index, name in enumerate(names) if name in names[:index]]:
            raise InputError(f"Two tools are named {repeated[0]}; rename one.")
        if self.tools and options.max_turns == 1:
            raise InputError(
                "rollout.max_turns is 1, but the last turn's calls are not run. Raise it."
            )
        # An environment of verifiers runs its own loop, as an agent does.
        self._agent = verifiers_id(options.environment) or (options.agent or "").rpartition(":")[2]
        if options.environment and not self._agent and "reset" not in self._hooks:
            raise InputError(f"{options.environment} makes an environment with no method reset.")
        if self._agent:
            from cohort.episodes.endpoint import Endpoint  # as aiohttp takes a while to import

            scorer.add_reward(self._agent)
            self._endpoint = Endpoint(request.model.base)
            waiting.spawn(self._endpoint.start())
        elif "get_reward" in self._hooks:
            scorer.add_reward(description["class"])
        if not scorer.names and not request.teacher:
            raise InputError(
                f"{options.environment} has no get_reward, so the config needs rewards."
            )
        self.example_turns = policy.format.check(self.tools) if self.tools else []
        if self._agent or "respond" in self._hooks:
            self.example_turns = self.example_turns or policy.format.check([])

    async def _describe(self) -> Any:
        description = await _ask_at_start(
            self._pool, self._options, ("make", {"seed": self._seed}), ("describe", {})
        )
        if "refusal" in description:
            raise InputError(description["refusal"])
        return description

    def _calls_of(self, home: Process, group: int, member: int) -> _Calls:
        # All members get the same random numbers, and so the same problem.
        seed = self._seed, "episode", group
        return _Calls(self._pool, home, (group, member), seed, self._options.tool_timeout_s)

    async def play(self, request: Play, rendered: Rendered) -> None:
        """Plays a group to its end, sends its completions, and keeps its episodes for `score`."""
        home = await self._pool.take_home(request.members)
        members = [
            _Member(
                Episode(self._policy, request, member), self._calls_of(home, request.group, member)
            )
            for member in range(request.members)
        ]
        await asyncio.gather(*(self._play_one(member, rendered) for member in members))
        self._pool.count_episodes(home, playing=-request.members)
        self._groups[request.group] = members
        completions = [row for member in members for row in member.episode.completions()]
        self._policy.send(Played(request.group, completions))

    async def _play_one(self, member: _Member, rendered: Rendered) -> None:
        try:
            if self._agent:
                member.own_reward = await self._run_agent(member, rendered.row)
                return
            await self._run_tool_loop(member, rendered)
            if "get_reward" in self._hooks:
                member.own_reward = await member.calls.answer("get_reward")
        except EpisodeError as error:
            member.episode.error, member.traceback = error.args
            member.has_lost_process = member.calls.home.loss is not None
        except ValueError as error:  # from the chat template or the tokenizer
            member.episode.error = str(error)

    async def _run_tool_loop(self, member: _Member, rendered: Rendered) -> None:
        episode, calls = member.episode, member.calls
        assert not isinstance(rendered.source, str)
        prompt = rendered.source
        form = self._policy.format
        if self._options.environment:
            await calls.value("make", seed=self._seed)
            if observation := await calls.value("reset", row=rendered.row):
                [last] = as_plain_text(prompt[-1:])
                text = form.as_text({"role": "user", "content": observation})["content"]
                content: Any = last.get("content") or ""
                content += [{"type": "text", "text": text}] if isinstance(content, list) else text
                prompt = [*prompt[:-1], last | {"content": content}]
        await self._policy.measure(prompt)
        part = episode.begin(prompt, self.tools, form, ends_with_prefill(prompt))
        while True:
            turn, _ = await episode.sample(part, TurnOptions(), self.tools)
            replies: Chat = []
            if "tool_calls" in turn:
                for call in turn["tool_calls"] if episode.has_turns_left else []:
                    replies.append(await self._use_tool(calls, part, call))
            elif "respond" in self._hooks:
                text = await calls.value("respond", messages=part.prompt + part.messages)
                replies = [] if text is None else [{"role": "user", "content": text}]
            if not replies or not episode.has_turns_left:
                return
            if "is_done" in self._hooks and await calls.value("is_done"):
                part.messages += replies  # for the rewards; the model reads no more
                return
            await self._policy.measure(replies)
            if not episode.append(part, replies):
                return

    async def _use_tool(self, calls: _Calls, part: Part, call: dict[str, Any]) -> Message:
        function = call["function"]
        name = function["name"]
        answer = await calls.answer("use_tool", name=name, arguments=function["arguments"])
        part.calls += 1
        if answer.failure and not calls.home.loss:
            error = {"error": f"No result after {calls.timeout_s:g} seconds."}
            result: Any = {"text": str(error), "traceback": "It ran past rollout.tool_timeout_s."}
        else:
            result = _value_of(answer, f"the call of {name:.100}")
        content: Any = result["text"]
        if "traceback" in result:
            part.failed_calls += 1
            self._log_failed_call(name, result["traceback"])
        elif result["parts"] and self._policy.tower:
            reply = self._policy.with_pictures([{"role": "tool", "content": result["parts"]}])
            content = as_plain_text(reply)[0]["content"]
        elif result["items"] is not None:
            content = ListResult(content)
            content.items = result["items"]
        own_id = {"tool_call_id": call["id"]} if "id" in call else {}  # which the model has written
        return {"role": "tool", "name": name, "content": content, **own_id}

    def _log_failed_call(self, name: str, cause: str) -> None:
        if cause not in self._logged_errors and len(self._logged_errors) < MAX_LOGGED_ERRORS:
            self._logged_errors.add(cause)
            log.warning("a call of %.100r failed:\n%s", name, cause.rstrip())

    async def _run_agent(self, member: _Member, row: dict[str, Any]) -> CallResult:
        """An agent may take as long as it needs, but only tool_timeout_s between its requests."""
        episode, calls, clock = member.episode, member.calls, self._pool.clock
        limit_s = calls.timeout_s
        if self._options.environment:
            # verifiers starts programs for every episode, all at once, before the first request.
            limit_s = max(limit_s, START_TIMEOUT_S)
            await replace(calls, timeout_s=limit_s).value("make", seed=self._seed)
        chat = ChatCompletions(episode)
        key = self._endpoint.open(chat.answer)
        arguments = {"row": row, "base_url": self._endpoint.base_url, "key": key}
        without_limit = replace(calls, timeout_s=math.inf)
        ended = asyncio.ensure_future(without_limit.answer("run_agent", **arguments))
        active_at, turns = clock(), 0
        while not ended.done():
            await asyncio.wait([ended], timeout=0.25)
            if chat.is_answering or episode.turns > turns or calls.home.waiting.count(True):
                active_at, turns = clock(), episode.turns
            elif not ended.done() and clock() - active_at > (calls.timeout_s if turns else limit_s):
                await calls.answer("stop_agent")
        self._endpoint.close(key)
        await chat.end()
        _value_of(ended.result(), "the agent")
        return ended.result()

    async def score(self, groups: list[Group]) -> None:
        """As Scorer.score, for groups that have been played. Their episodes take the place of their
        completions, and a failed one counts as a failure of every reward."""
        played = [self._groups.pop(group.scored.group) for group in groups]
        for group, members in zip(groups, played, strict=True):
            self._put_episodes_in(group, members)
        await self._scorer.score(groups)
        for group, members in zip(groups, played, strict=True):
            waiting.spawn(members[0].calls.forget(len(members)))
            for member in members:
                if member.episode.error:
                    self._add_faults(group.scored, member, group.place)

    def _put_episodes_in(self, group: Group, members: list[_Member]) -> None:
        scored, of_row = group.scored, group.cases[0]
        scored.completions, group.cases, group.home = [], {}, members[0].calls.home
        for index, member in enumerate(members):
            episode, parts = member.episode, member.episode.parts
            ids = [id for row in episode.completions() for id in row.ids]
            text = self._policy.format.decode(ids, skips_special=True)
            scored.completions.append(text)
            scored.transcripts += episode.transcripts()
            if member.own_reward:
                group.own_rewards[index] = member.own_reward
            if not episode.error:
                prompt = parts[0].prompt if parts else of_row.prompt
                messages = [_for_rewards(each) for part in parts for each in part.messages]
                group.cases[index] = Case(
                    prompt, of_row.prompt_text, of_row.row, text, ids, member.calls.key, messages
                )
        if parts := members[0].episode.parts:
            scored.prompt = scored.transcripts[0].prompt
            scored.question = words_of(parts[0].prompt[-1])

    def _add_faults(self, scored: Scored, member: _Member, place: str) -> None:
        summary = f"On {place}, an episode failed: {member.episode.error}."
        log.warning("%s", f"{summary}\n{member.traceback}".strip())
        # It has no reward to lose that does not apply to its group, or that an agent never gives.
        every = range(len(self._scorer.names))
        rewards = [each for each in every if any(row[each] is not None for row in scored.rewards)]
        index = member.episode.member
        scored.faults += [
            RewardFault(
                reward, index, index + 1, summary, member.traceback, member.has_lost_process
            )
            for reward in rewards or every
        ]
