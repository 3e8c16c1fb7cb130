"""Tools and environments, on scripted turns."""

import json

import pytest

from cohort.errors import InputError
from scripted_turns import model_in, play
from tool_models import (
    CHATML,
    MISTRAL,
    SHORT_TEMPLATE,
    call_text,
    make_chat_model,
    template_of_trl,
)

CODE = '''
import os, random, signal, sqlite3, sys, threading, time
import numpy as np

together = threading.Barrier(4)

def act(how: str) -> str:
    """Does as it is told.

    Args:
        how: What to do.
    """
    return eval(how)

def reward(completions):
    return [len(messages) for messages in completions]

class Guess:
    def reset(self, **row):
        self.secret = random.randrange(10**9)
        time.sleep(random.SystemRandom().random() / 50)
        self.secret += np.random.randint(10**9)
        self.guesses = []
        return f" {self.secret}"

    def respond(self, messages):
        self.guesses.append(messages[-1]["content"])
        return None if self.guesses[-1] == "right" else f"Not {self.guesses[-1]}."

    async def get_reward(self):
        return len(self.guesses)

class Database:
    def reset(self, **row):
        self.connection = sqlite3.connect(":memory:")
        self.has_ended = False

    def query(self, sql: str) -> str:
        """Runs a query.

        Args:
            sql: The query.
        """
        self.has_ended = sql == "select 0"
        return self.connection.execute(sql).fetchone()[0]

    def is_done(self):
        return self.has_ended

made = []

class Flaky:
    def reset(self, **row):
        made.append(self)
        if len(made) == 2:
            raise ConnectionError("The sandbox is down.")

    def get_reward(self):
        return 1

def reads_environments(environments, completions):
    if completions[0][0]["content"] == "die":
        os._exit(3)
    return [1] * len(environments)

def counts_rows(completions):
    return [len(messages[1]["content"]) for messages in completions]

def takes_everything(**arguments):
    return reads_environments(arguments["prompts"], arguments["completions"])

class NoReset:
    pass

class NoReward:
    def reset(self): pass

class Undocumented(NoReward):
    def close(self, force): pass

class Twin(NoReward):
    def act(self):
        """Acts."""

def broken():
    raise OSError("No licence.")
'''


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def make_episodes(make_task, chat_model):
    def make(code=CODE, folder=chat_model, names=("reward",), workers=1, **episodes):
        options = {"model": model_in(folder), "names": names, "workers": workers}
        limits = {"max_completion_length": 400, "max_prompt_tokens": 2000}
        return make_task(code=code, episodes=episodes, **options, **limits)

    return make


def acting(how):
    return [call_text("act", how=how), "Done."]


def results_of(group):
    return [[m["content"] for m in messages if m["role"] == "tool"] for messages in group.messages]


def test_blocking_tools_of_all_episodes_run_at_once(make_episodes):
    pair = [acting("together.wait(30) >= 0")] * 2
    for group in play(make_episodes(tools=["act"]), pair, pair):
        assert results_of(group) == [["True"], ["True"]]


def test_a_tool_that_raises_hangs_or_floods_costs_only_its_own_episode(make_episodes):
    task = make_episodes(tools=["act"], tool_timeout_s=2)
    hows = ["1 / 0", "sys.exit(4)", "time.sleep(1000)", "'x' * 10**8", "chr(0xD800)", "os.getpid()"]
    group, other = play(task, map(acting, hows), [acting("1"), acting("2")])
    *results, [process] = results_of(group)
    assert results == [
        ["{'error': 'division by zero'}"],
        ["{'error': '4'}"],
        ["{'error': 'No result after 2 seconds.'}"],
        [],  # it is dropped, and the episode ends
        ["?"],
    ]
    assert group.scored.rewards == [[3], [3], [3], [1], [3], [3]]
    assert [t.failed_calls for t in group.scored.transcripts] == [1, 1, 1, 0, 0, 0]
    assert (group.failed, other.failed, results_of(other)) == ([], [], [["1"], ["2"]])
    # The thread that hangs has gone with its process.
    assert results_of(play(task, [acting("os.getpid()")], first_group=2)) != [[process]]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("os._exit(9)", "exited with status 9"),
        pytest.param("10 ** 10 ** 10", "was stuck in a call", marks=pytest.mark.long),
    ],
)
def test_a_tool_that_kills_its_process_costs_only_that_process(make_episodes, how, cause):
    task = make_episodes(tools=["act"], workers=2, tool_timeout_s=2)
    group, other = play(task, [acting(how), ["No call."]], [acting("1"), acting("2")])
    assert (group.failed, group.scored.rewards) == ([0], [[None], [1]])
    assert f"the call of act lost its process, which {cause}" in group.scored.faults[0].summary
    assert (other.failed, results_of(other)) == ([], [["1"], ["2"]])
    assert results_of(play(task, [acting("3")], first_group=2)) == [["3"]]


def test_a_tool_may_set_an_alarm_and_return_a_list(make_episodes):
    task = make_episodes(tools=["act"], names=("counts_rows",))
    alarm = "[(signal.signal(signal.SIGALRM, print), signal.alarm(1), time.sleep(1.2))[2:]]"
    group = play(task, [acting(alarm), acting("[dict(type='text', text=t) for t in 'abc']")])
    assert (results_of(group), group.scored.rewards) == ([["[(None,)]"], ["abc"]], [[1], [3]])


def test_a_group_has_one_problem_whatever_runs_beside_it(make_episodes):
    task = make_episodes(environment="Guess")
    groups = play(task, *[[["right"]] * 4] * 3)
    prompts = [{transcript.prompt for transcript in group.scored.transcripts} for group in groups]
    assert [len(each) for each in prompts] == [1, 1, 1]
    assert len(set.union(*prompts)) == 3
    assert {play(task, [["right"]], first_group=1).scored.prompt} == prompts[1]


def test_user_turns_are_appended_as_the_template_writes_them(make_episodes):
    task = make_episodes(environment="Guess", max_turns=3)
    group = play(task, [["1", "right"], ["1", "2", "3"]])
    assert [m["content"] for m in group.messages[0]] == ["1", "Not 1.", "right"]
    assert group.scored.rewards == [[3, 2], [5, 3]]  # the last guess is heard, but not answered
    for completion, messages in zip(group.completions, group.messages, strict=True):
        whole = task.tokenizer.apply_chat_template(
            [{"role": "user", "content": group.scored.question}, *messages]
        )
        assert completion.prompt + completion.ids == whole["input_ids"][:-1]  # less its newline
        sampled = [id for id, mask in zip(completion.ids, completion.mask, strict=True) if mask]
        turns = [m["content"] + "<|im_end|>" for m in messages if m["role"] == "assistant"]
        assert task.tokenizer.decode(sampled) == "".join(turns)


def test_is_done_ends_an_episode_whose_environment_keeps_to_its_thread(make_episodes):
    script = [call_text("query", sql=f"select {number}") for number in (7, 0, 8)]
    group = play(make_episodes(environment="Database"), [script, script])
    assert results_of(group) == [["7", "0"]] * 2
    assert group.completions[0].mask[-1]


def test_an_episode_whose_reset_fails_is_a_failure_of_every_reward(make_episodes):
    group = play(make_episodes(environment="Flaky"), [["Hi."]] * 3)
    [failed] = group.failed
    assert group.scored.rewards.pop(failed) == [None, None]
    assert group.scored.rewards == [[1, 1], [1, 1]]
    assert group.completions[failed].ids == []
    assert [fault.reward for fault in group.scored.faults] == [0, 1]
    assert "reset raised ConnectionError: The sandbox is down" in group.scored.faults[0].summary


def test_a_reward_that_kills_its_process_costs_no_episode(make_episodes):
    task = make_episodes(environment="Database", tools=["act"], names=("takes_everything",))
    slow = [*acting("time.sleep(0.5)")[:1], call_text("query", sql="select 1"), "Done."]
    group, other = play(task, [["die"], ["a"]], [slow, slow])
    assert (group.scored.rewards, other.scored.rewards) == ([[None], [1]], [[1], [1]])
    assert results_of(other) == [["None", "1"]] * 2


def test_a_reward_is_not_given_environments_that_were_lost(make_episodes):
    group = play(
        make_episodes(environment="Database", names=("reads_environments",)), [["die"], ["a"]]
    )
    assert group.failed == [0, 1]
    assert "environments were lost" in group.scored.faults[1].summary


VERL = """
import sys, types
schema = {"type": "function", "function": {"name": "renamed", "description": "As given."}}

def search(query):
    return {"found": query}, 0.5

# As much of verl.tools.function_tool as its decorator leaves behind.
verl = sys.modules["verl.tools.function_tool"] = types.ModuleType("function_tool")
dumped = types.SimpleNamespace(model_dump=lambda **_: schema)
entry = types.SimpleNamespace(name="renamed", fn=search, tool_schema=dumped)
verl.FUNCTION_TOOL_REGISTRY = {"renamed": entry}
verl.normalize_function_tool_return = lambda r: [types.SimpleNamespace(text=r[0]["found"])]

def reward(completions):
    return [0] * len(completions)
"""


def test_a_function_tool_of_verl_has_the_name_and_the_result_that_verl_gives_it(make_episodes):
    group = play(make_episodes(VERL, tools=["search"]), [[call_text("renamed", query="a"), "Ok."]])
    assert group.scored.prompt.startswith("renamed ")
    assert results_of(group) == [["a"]]


MISTRAL_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% else %}{{ m.content }}{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}"
    "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}</s>{% endif %}{% endfor %}"
)


def test_the_parser_is_the_one_that_reads_the_template_back(make_episodes, tmp_path):
    folder = make_chat_model(tmp_path / "model", MISTRAL_TEMPLATE, MISTRAL)
    calls = "".join(f'[TOOL_CALLS]act[ARGS]{{"how": "{n}"}}' for n in (1, 2))
    group = play(make_episodes(folder=folder, tools=["act"]), [[calls, "Three."]])
    assert results_of(group) == [["1", "2"]]
    assert group.messages[0][-1] == {"role": "assistant", "content": "Three."}


def test_a_file_may_hold_the_parser(make_episodes, tmp_path):
    function = {"name": "act", "arguments": {"how": "{content}"}}
    calls = {"open": "run(", "close": ")", "repeats": True, "transform": {"function": function}}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>"}}
    file = tmp_path / "parser.json"
    file.write_text(json.dumps({"start_anchor": "assistant\n", "fields": fields}))
    task = make_episodes(tools=["act"], tool_parser=str(file))
    assert results_of(play(task, [["run(6 * 7)", "Ok."]])) == [["42"]]


@pytest.mark.parametrize(
    "call", ["[1]", '{"name": 1}', '{"name": "act", "arguments": ' + "[" * 150 + "]" * 150 + "}"]
)
def test_a_malformed_call_ends_its_episode_and_is_counted(make_episodes, call):
    group = play(make_episodes(environment="Database"), [[f"<tool_call>{call}</tool_call>"]])
    [transcript] = group.scored.transcripts
    assert (transcript.turns, transcript.calls, transcript.failed_calls) == (1, 1, 1)
    assert group.failed == []


@pytest.mark.parametrize(
    ("episodes", "words"),
    [
        ({"environment": "NoReset"}, "no method reset"),
        (
            {"environment": "NoReward", "names": ()},
            "has no get_reward, so the config needs rewards",
        ),
        ({"environment": "Undocumented"}, "The tool close needs type hints"),
        ({"environment": "Twin", "tools": ["act"]}, "Two tools are named act"),
        ({"environment": "broken"}, "broken raised OSError: No licence"),
        ({"tools": ["act"], "max_turns": 1}, "the last turn's calls are not run"),
        ({"tools": ["Guess"]}, "goes in rollout.environment"),
        ({"tools": ["absent"]}, "has no function named absent"),
        ({"tools": ["act"], "tool_parser": "other"}, "must be hermes, qwen3_xml"),
        ({"tools": ["act"], "tool_parser": "/absent.json"}, "is no response template"),
    ],
)
def test_refusals(make_episodes, episodes, words):
    with pytest.raises(InputError, match=words):
        make_episodes(**episodes)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (SHORT_TEMPLATE.replace("<|im_end|>", ""), "does not end the model's turn with an EOS"),
        (SHORT_TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"), "leaves out a"),
        (template_of_trl("phi3_5"), "Set data.chat_template"),
        (SHORT_TEMPLATE.replace("in tools or []", "in []"), "does not show tools"),
        (SHORT_TEMPLATE.replace("tool_call>", "call>"), "Set rollout.tool_parser"),
    ],
    ids=range(5),
)
def test_a_template_that_cannot_serve_is_refused_at_once(make_episodes, tmp_path, template, words):
    with pytest.raises(InputError, match=words):
        make_episodes(folder=make_chat_model(tmp_path / "model", template, CHATML), tools=["act"])
