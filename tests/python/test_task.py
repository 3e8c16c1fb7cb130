"""Rows, prompts and rewards, as the text worker serves them."""

import json
import re

import pytest
from transformers import AutoTokenizer

from cohort.errors import InputError
from cohort.messages import DataOptions, Draw, ModelFound, Prepare, RewardSource, Score
from cohort.task import Task
from tiny_models import BOS, EOS, TOKENS

A, B = TOKENS.index("a"), TOKENS.index("b")
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def make_task(tmp_path, tiny_model):
    def make(rows=({"prompt": "hi"},), code="def reward(): return [0, 0]", seed=0, **data):
        if not isinstance(rows, bytes):
            rows = "\n".join(map(json.dumps, rows)).encode()
        (tmp_path / "rows.jsonl").write_bytes(rows)
        file = tmp_path / f"code_{len(list(tmp_path.iterdir()))}.py"
        file.write_text(code)
        options = {
            "train": [f"{file}:rows" if "def rows" in code else str(tmp_path / "rows.jsonl")],
            "prompt_column": "prompt",
            "chat": None,
            "system_prompt": None,
            "chat_template_kwargs": "{}",
            "shuffle": True,
            "max_prompt_tokens": 100,
        }
        rewards = [RewardSource(f"{file}:reward", None)]
        data = DataOptions(**options | data)
        return Task(
            Prepare(
                ModelFound(str(tiny_model), "", None, ""),
                len(TOKENS),
                data,
                "the limit",
                rewards,
                seed,
                9,
            )
        )

    return make


def draw(task, count=1, cursor=0):
    return task.prompts.draw(Draw(cursor, 0, count)).prompts


def score(task):
    return [scores[0] for scores in task.score(Score(3, 0, 0, [[A, B, EOS], [B]])).rewards]


def test_a_plain_prompt_gets_one_bos_and_a_templated_one_no_second(make_task, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    templated = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert templated.count(BOS) == 1
    assert draw(make_task([{"prompt": "ab"}]))[0].ids == [BOS, A, B]
    assert draw(make_task([{"prompt": CHAT}]))[0].ids == templated
    assert draw(make_task(chat=True))[0].ids == templated


def test_system_prompt_and_template_arguments(make_task):
    task = make_task(system_prompt="be brief", chat_template_kwargs='{"opening": "so"}')
    assert task.prompts.render(0).text == "<s>system:be brief\nuser:hi\nassistant:so"


def test_each_epoch_is_a_new_seeded_permutation(make_task):
    rows = [{"prompt": str(n)} for n in range(20)]
    order = [prompt.row for prompt in draw(make_task(rows), 40)]
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    assert [prompt.row for prompt in draw(make_task(rows), 9, cursor=15)] == order[15:24]
    assert [prompt.row for prompt in draw(make_task(rows, seed=1), 40)] != order


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(make_task, encoding):
    task = make_task('{"prompt": "é\u2028a"}\r\n\r\n  {"prompt": "b"}'.encode(encoding))
    assert [task.prompts.render(row).text for row in (0, 1)] == ["é\u2028a", "b"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"[1]", "must be an object"),
        (b'{"prompt": ""}', "must be some text"),
        (b'{"prompt": null}', "must be some text"),
        (b'{"prompt": [{"content": "a"}]}', "each with a role"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "not JSON"),
    ],
    ids=range(6),
)
def test_a_bad_row_is_named_by_its_line(make_task, line, cause):
    with pytest.raises(InputError, match=f"rows.jsonl:3: .*{cause}"):
        make_task(b'{"prompt": "a"}\n\n' + line)


def test_a_row_that_cannot_be_encoded_is_refused_early_or_dropped_late(make_task):
    rows = [{"prompt": "a"}] * 1000 + [{"prompt": "\ud83d"}]
    assert draw(make_task(rows, shuffle=False), cursor=1000)[0].row == 0
    with pytest.raises(InputError, match=r"rows\.jsonl:1000: the prompt is not valid text"):
        make_task(rows[1:])


def test_a_generators_random_rows_follow_the_seed(make_task):
    code = "import random\ndef reward(): pass\ndef rows(): yield {'prompt': str(random.random())}"
    texts = [make_task(code=code, seed=seed).prompts.render(0).text for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


def test_a_reward_gets_what_trl_gives(make_task):
    code = f"""
def reward(prompts, completions, completion_ids, answer, trainer_state, **others):
    assert prompts == [{CHAT}] * 2
    assert completions == [[dict(role="assistant", content=text)] for text in ("ab", "b")]
    assert completion_ids == [[{A}, {B}, {EOS}], [{B}]]
    assert (trainer_state.global_step, trainer_state.max_steps) == (2, 9)
    assert others == dict(rare=[None, None])
    return answer
"""
    rows = [{"prompt": CHAT, "answer": 4}, {"prompt": CHAT, "rare": 1}]
    assert score(make_task(rows, code)) == [4, 4]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def reward(completions): return [len(text) for text in completions]", [2, 1]),
        ("async def reward(): return (True, 0.5)", [1, 0.5]),
        ("def reward(): return [None, float('nan')]", [None, None]),
        ("import torch\ndef reward(): return torch.tensor([1.0, 2.0])", [1, 2]),
    ],
)
def test_what_a_reward_may_return(make_task, code, expected):
    assert score(make_task(code=code)) == expected


@pytest.mark.parametrize("result", ["[1]", "[1, '2']", "[1, float('inf')]", "None", "3", "'12'"])
def test_what_a_reward_may_not_return(make_task, result):
    with pytest.raises(InputError, match=re.escape("must return a list of 2")):
        score(make_task(code=f"def reward(): return {result}"))


def test_an_argument_that_no_column_supplies_is_refused_at_the_start(make_task):
    with pytest.raises(InputError, match="needs the argument solution"):
        make_task(code="def reward(completions, solution): pass")
