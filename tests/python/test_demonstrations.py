"""Which tokens of a warm-up's row are trained on, under real chat templates."""

import itertools
import json

import pytest

from cohort import messages
from cohort.data.demonstrations import Demonstrations
from cohort.data.prompts import Prompts
from cohort.errors import InputError
from real_templates import MODELS, format_of
from tool_models import TRL_TEMPLATES, template_of_trl

CHAT = [
    {"role": "user", "content": "QUESTION one"},
    {"role": "assistant", "content": "ANSWER one"},
    {"role": "user", "content": "QUESTION two"},
    {"role": "assistant", "content": "ANSWER two"},
]
# These read a message's content only as a list of parts.
OF_IMAGES = "idefics3", "llava_next", "smolvlm"


def sequences_of(tmp_path, form, rows, name="rows.jsonl", limit=4000, **data):
    file = tmp_path / name
    file.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    options = messages.DataOptions([], [], None, "prompt", None, None, None, "{}", False, 9, None)
    vars(options).update(data)
    schedule = messages.Schedule(0, 1, None, 1, 1, 2)
    warmup = messages.WarmupSource([messages.DataSource(str(file), None, None)], limit)
    request = messages.Prepare(None, 0, options, "", None, schedule, warmup=warmup)
    request.eos_ids = [*form.eos_ids]
    demonstrations = Demonstrations(
        request, form.encoder, Prompts(None, form.encoder, request, []), []
    )
    return demonstrations.fetch(messages.FetchDemonstrations(0, 1)).demonstrations


def trained_turns(sequences):
    tokens = (zip(each.mask, each.completion_ids, strict=True) for each in sequences)
    stretches = (itertools.groupby(each, lambda token: token[0]) for each in tokens)
    return [[id for _, id in ids] for each in stretches for mask, ids in each if mask]


@pytest.mark.parametrize(
    "name",
    [name for name in TRL_TEMPLATES if not name.startswith(OF_IMAGES)]
    + [pytest.param(name, marks=pytest.mark.long) for name in MODELS],
)
def test_only_the_assistants_turns_train_each_up_to_its_eos(tmp_path, name):
    form = format_of(name)
    turns = trained_turns(sequences_of(tmp_path, form, [{"messages": CHAT}]))
    for turn, number in zip(turns, ("one", "two"), strict=True):
        text = form.decode(turn)
        assert f"ANSWER {number}" in text and text.count("ANSWER") == 1 and "QUESTION" not in text
        assert [id in form.eos_ids for id in turn] == [False] * (len(turn) - 1) + [True]

    [last] = sequences_of(tmp_path, form, [{"prompt": CHAT[:3], "completion": CHAT[3:]}])
    assert trained_turns([last]) == turns[1:]
    assert "ANSWER one" in last.prompt


@pytest.mark.parametrize("name", ["phi3_training", "llama3_training", "gemma3_training"])
def test_the_mask_is_that_of_transformers_where_a_template_marks_the_assistants_tokens(
    tmp_path, name
):
    """But for a line break or a second EOS after an EOS, which the model never samples."""
    assert "endgeneration" in template_of_trl(name)
    form = format_of(name)
    [ours] = sequences_of(tmp_path, form, [{"messages": CHAT}])
    theirs = form.encoder.tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    ids, mask = theirs["input_ids"], theirs["assistant_masks"]
    expected = [
        bool(m) and before not in form.eos_ids for m, before in zip(mask, [0, *ids], strict=False)
    ]
    length = len(ours.prompt_ids + ours.completion_ids)
    assert ours.prompt_ids + ours.completion_ids == ids[:length]
    assert [False] * len(ours.prompt_ids) + ours.mask == expected[:length]
    assert {*itertools.compress(ids[length:], expected[length:])} <= form.eos_ids


def test_a_template_that_drops_earlier_thoughts_gives_a_sequence_for_each_turn(tmp_path):
    thinking = [each | {"reasoning_content": "THOUGHT"} for each in CHAT]
    first, second = sequences_of(tmp_path, format_of("qwen3"), [{"messages": thinking}])
    assert "THOUGHT" in first.completion and "THOUGHT" in second.completion
    assert "ANSWER one" in second.prompt and "THOUGHT" not in second.prompt


def test_calls_train_and_their_results_do_not(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"to": 2}}}
    chat = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [call]}]
    chat += [{"role": "tool", "name": "add", "content": "RESULT"}, CHAT[1]]
    tools = json.dumps([{"type": "function", "function": {"name": "add", "description": "ADDS"}}])
    form = format_of("qwen2_5")
    [sequence] = sequences_of(tmp_path, form, [{"messages": chat, "tools": tools}])
    assert [*map(form.decode, trained_turns([sequence]))] == [
        '<tool_call>\n{"name": "add", "arguments": {"to": 2}}\n</tool_call><|im_end|>',
        "ANSWER one<|im_end|>",
    ]
    assert "ADDS" in sequence.prompt and "RESULT" in sequence.completion


def test_a_prompt_is_rendered_as_grpos_are(tmp_path):
    form, rows = format_of("qwen2_5"), "Prompt;Completion\nask;say\n"
    [plain] = sequences_of(tmp_path, form, rows, "rows.csv")
    assert (plain.prompt, plain.completion) == ("ask", "say<|im_end|>")
    [chat] = sequences_of(tmp_path, form, rows, "rows.csv", system_prompt="SYSTEM")
    assert chat.prompt.endswith(
        "SYSTEM<|im_end|>\n<|im_start|>user\nask<|im_end|>\n<|im_start|>assistant\n"
    )
    assert chat.completion == "say<|im_end|>"
    [begun] = sequences_of(tmp_path, form, [{"prompt": CHAT[:2], "completion": " more"}])
    assert begun.prompt.endswith("ANSWER one") and begun.completion == " more<|im_end|>"


@pytest.mark.long
def test_no_token_spans_the_end_of_the_prompt(tmp_path):
    form = format_of(MODELS[0])
    [sequence] = sequences_of(
        tmp_path, form, [{"prompt": "It is the", "completion": "re<|im_end|>"}]
    )
    encode = form.encoder.tokenizer.encode
    assert len(encode("It is there")) == 3
    assert (sequence.prompt_ids, sequence.completion_ids) == (
        encode("It is the"),
        encode("re<|im_end|>"),
    )


def test_a_long_row_is_skipped_and_a_bad_one_is_named(tmp_path):
    form, short = format_of("qwen2_5"), {"prompt": "a", "completion": "b"}
    rows = [short | {"completion": "b" * 9}, short]
    assert [each.row for each in sequences_of(tmp_path, form, rows, limit=10)] == [1]
    for row, problem in [
        ({"messages": CHAT[:1]}, "the assistant has no message"),
        ({"prompt": "a", "completion": ""}, "the completion is empty"),
        ({"prompt": "a", "completion": CHAT[1:2]}, "the prompt is plain text"),
        ({"messages": [{"from": "human", "value": "a"}]}, "each with a role and a content"),
    ]:
        with pytest.raises(InputError, match=f"rows.jsonl:2: .*{problem}"):
            sequences_of(tmp_path, form, [short, row])
