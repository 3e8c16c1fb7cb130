"""Prompts, as the text worker fetches them."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from cohort.data.chats import as_plain_text, parse_chat
from cohort.errors import InputError
from cohort.messages import FetchPrompts
from tiny_models import BOS, TOKENS

A, B = TOKENS.index("a"), TOKENS.index("b")
CHAT = [{"role": "user", "content": "hi"}]


def fetch(task, count=1, cursor=0):
    return task.prompts.fetch(FetchPrompts(cursor, 0, count)).prompts


def test_a_plain_prompt_gets_one_bos_and_a_templated_one_no_second(make_task, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    templated = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert templated.count(BOS) == 1
    assert fetch(make_task([{"prompt": "ab"}]))[0].ids == [BOS, A, B]
    assert fetch(make_task([{"prompt": CHAT}]))[0].ids == templated
    assert fetch(make_task(chat=True))[0].ids == templated


def test_system_prompt_and_template_arguments(make_task):
    task = make_task(system_prompt="be brief", chat_template_kwargs='{"opening": "so"}')
    assert task.prompts.render(0).text == "<s>system:be brief\nuser:hi\nassistant:so"


def test_each_epoch_is_a_new_seeded_permutation(make_task):
    rows = [{"prompt": str(n)} for n in range(20)]
    order = [prompt.row for prompt in fetch(make_task(rows), 40)]
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    assert [prompt.row for prompt in fetch(make_task(rows), 9, cursor=15)] == order[15:24]
    assert [prompt.row for prompt in fetch(make_task(rows, seed=1), 40)] != order


def test_a_bad_row_far_into_a_file_is_skipped_and_named_in_the_log(make_task, caplog):
    task = make_task(b'{"prompt": "a"}\n' * 10_000 + b'oops\n{"prompt": "b"}', shuffle=False)
    fetched = task.prompts.fetch(FetchPrompts(10_000, 0, 1))
    assert (fetched.prompts[0].row, fetched.cursor) == (10_001, 10_002)
    assert "rows.jsonl:10001: this line" in caplog.text


def test_a_row_that_cannot_be_encoded_is_refused_early_or_dropped_late(make_task):
    rows = [{"prompt": "a"}] * 1000 + [{"prompt": "\ud83d"}]
    assert fetch(make_task(rows, shuffle=False), cursor=1000)[0].row == 0
    with pytest.raises(InputError, match=r"rows\.jsonl:1000: the prompt is not valid text"):
        make_task(rows[1:])


def test_a_generators_random_rows_follow_the_seed(make_task):
    code = "import random\ndef reward(completions): pass\n"
    code += "def rows(): yield {'prompt': str(random.random())}"
    texts = [make_task(code=code, seed=seed).prompts.render(0).text for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "ls"}]}
RESULTS = [["a.txt", "b.txt"], {"text": "hi", "lang": "en"}, [], [{"text": "hi"}]]


@pytest.mark.parametrize("role", ["tool", "ipython"])
def test_calls_and_results_reach_the_template_as_they_are(role):
    chat = [CALL, *({"role": role, "content": result} for result in RESULTS)]
    assert as_plain_text(chat) == chat
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert as_plain_text([{"role": role, "content": parts}]) == [{"role": role, "content": "ab"}]


@pytest.mark.parametrize("text", ["a", "{1} {2}", 'it\'s "}\n {" \\', "long " * 99])
def test_messages_that_went_from_parquet_to_csv(text):
    chat = [{"role": "system", "content": text}, {"role": "user", "content": text}]
    assert parse_chat(str(np.array(chat))) == chat


@pytest.mark.parametrize(
    "text", ['[{"role": "user", "content": "a "b" c"}]', "[{'from': 'human', 'value': 'a'}]"]
)
def test_text_that_nearly_spells_messages_is_refused(text):
    with pytest.raises(ValueError, match="looks like messages"):
        parse_chat(text)


@pytest.mark.parametrize(
    "text", ['[{"from": "Oslo", "to": "Rome"}]', '[{"role": "user", "content": "a"}] Sum it up.']
)
def test_other_text_that_begins_with_a_list_stays_text(text):
    assert parse_chat(text) is None
