"""A real chat template writes random messages, and cohort must read each back."""

import json
import random
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError

from cohort import messages
from cohort.episodes.single_turn import SingleTurns
from cohort.errors import InputError
from real_templates import MODELS, format_of, kind_of
from tool_models import TRL_TEMPLATES

WITHOUT_TOOLS = """cohere cohere2 deepseek_r1_distill deepseekv3 gemma gemma3 idefics3 llama3
llava_next phi3 phi3_5 qwen2_5_vl smolvlm SmolLM2-135M-Instruct OLMo-2-0425-1B-Instruct""".split()
# These leave a call to the message's text, where their models write it so.
OWN_CALLS = {
    "lfm2": lambda calls: "<|tool_call_start|>[{}]<|tool_call_end|>".format(
        ", ".join(
            f"{c['name']}({', '.join(f'{k}={v!r}' for k, v in c['arguments'].items())})"
            for c in calls
        )
    ),
    "SmolLM3-3B": lambda calls: "\n".join(
        f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in calls
    ),
    "granite-3.1-1b-a400m-instruct": lambda calls: f"<|tool_call|>{json.dumps(calls)}",
}
PIECES = [*"aZ7 ,:{}[]()=<>\"'\\/&é漢😀\u2028\t", "\n", "\n    ", "\\n", "None", "true", "42"]
SCHEMAS = {
    "code": {"type": "string"},
    "note": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "limit": {"type": "integer", "nullable": True},
    "rows": {"type": "array", "items": {"type": "string"}},
    "tree": {"type": "object"},
}
PARAMETERS = {
    "type": "object",
    "properties": {name: schema | {"description": "It."} for name, schema in SCHEMAS.items()},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It.", "parameters": PARAMETERS}}
    for name in ("save_file", "run_it", "tell2")
]


def text_of(draw):
    return "".join(draw.choices(PIECES, k=draw.choice([0, 1, 1, 5, 12])))


def value_of(draw, name, depth=0):
    match name:
        case "code" | "note":
            return text_of(draw)
        case "count" | "limit":
            return None if name == "limit" and draw.random() < 0.5 else draw.randint(-9, 999)
        case "ratio":
            return draw.choice([0.5, -2.25, 1e-07])
        case "flag":
            return draw.random() < 0.5
        case "rows":
            return [text_of(draw) for _ in range(draw.randrange(3))]
    names = draw.sample([*SCHEMAS], draw.randrange(4 - depth))
    return {name: value_of(draw, name, depth + 1) for name in names}


def turn_with(content, functions=(), thought=None):
    calls = [
        {"id": f"call{n:05}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    message = {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})
    return message | ({"reasoning_content": thought, "thinking": thought} if thought else {})


def histories(writes_calls):
    """A turn begins after a question, after a result, or after a user's reply."""
    question = {"role": "user", "content": "Go."}
    call = turn_with("", [{"name": "tell2", "arguments": {}}]) if writes_calls else turn_with("Hm.")
    result = {"role": "tool", "name": "tell2", "tool_call_id": "call00000", "content": "Done."}
    return [[question], [question, call, result], [question, turn_with("No."), question]]


def sampled(form, text):
    """The ids of a turn, up to the EOS at which a sampler would stop."""
    tokenizer = form.encoder.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=False)
    ends = [index for index, id in enumerate(ids) if id in form.eos_ids]
    return ids[: ends[0] + 1] if ends else [*ids, tokenizer.eos_token_id]


NAMES = [
    pytest.param(name, marks=pytest.mark.long if "/" in name or "_training" in name else [])
    for name in TRL_TEMPLATES + MODELS
]


@pytest.mark.parametrize("name", NAMES)
def test_what_the_template_writes_is_read_back(name):
    plain = format_of(name)
    if kind_of(name) in WITHOUT_TOOLS:
        with pytest.raises(InputError, match="does not show tools"):
            plain.check(TOOLS)
        return
    plain.check(TOOLS)
    own_calls = OWN_CALLS.get(kind_of(name))
    draw, read = random.Random(name), []
    forms = {thinks: plain.with_arguments({"enable_thinking": thinks}) for thinks in (True, False)}
    for trial in range(48):
        thinks, history = trial % 2 == 0, histories(not own_calls)[trial % 3]
        form = forms[thinks]
        thought = draw.choice([None, f"Think{text_of(draw)}so"]) if thinks else None
        content = draw.choice(["", f"Say{text_of(draw)}so"])
        tools = draw.sample(TOOLS, draw.choice([0, 1, 1, 3]))
        functions = [
            {"name": t["function"]["name"], "arguments": value_of(draw, "tree")} for t in tools
        ]
        message = turn_with(content, functions, thought)
        if own_calls and functions:
            message = turn_with(content + own_calls(functions), [], thought)

        arguments = {"tools": TOOLS, "tokenize": False, "enable_thinking": thinks}
        render = form.encoder.tokenizer.apply_chat_template
        prompt = render(history, add_generation_prompt=True, **arguments)
        try:
            whole = render([*history, message], **arguments)
        except TemplateError:  # it takes only one call, or not both text and thoughts beside one
            continue
        if not whole.startswith(prompt):  # no such turn can follow this prompt
            continue
        ids = sampled(form, whole.removeprefix(prompt))
        text, opening = form.decode(ids), form.opening_of(prompt)
        got, is_malformed = form.parse(messages.Completion(ids, stopped=True), opening, TOOLS)

        # A template may leave out a part of a message, which then no model has written.
        calls = [call["function"] for call in got.get("tool_calls", [])]
        assert calls == [each for each in functions if each["name"] in text], text
        thoughts = got.get("reasoning_content") or got.get("thinking")
        written = [thought if "Think" in text else None, content if "Say" in text else ""]
        if name.startswith("gptoss") and calls and content:  # its thought is the text beside a call
            written = [content, ""]
        assert [thoughts, got["content"], is_malformed] == [*written, False], text
        read.append((trial % 3, bool(calls)))

        if calls and len(read) % 8 == 1:
            for length in range(1, len(ids) - 1):
                cut = messages.Completion(ids[:length])
                assert "tool_calls" not in form.parse(cut, opening, TOOLS)[0]
                # An EOS or a stop string may come at any token too.
                cut.stopped = True
                early = form.parse(cut, opening, TOOLS)[0].get("tool_calls", [])
                assert [call["function"] for call in early] == calls[: len(early)]
    assert {place for place, has_calls in read if has_calls} == {0, 1, 2}


@pytest.mark.parametrize("name", NAMES)
def test_results_and_replies_stay_text(name):
    if kind_of(name) in ("idefics3", "llava_next", "smolvlm"):  # which take only lists of parts
        with pytest.raises(
            (InputError, ValueError), match=r"leaves out the text|no attribute 'text'"
        ):
            format_of(name).check([])
        return
    form = format_of(name)
    tokenizer = form.encoder.tokenizer
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    spelled = "".join(special[:40])
    for role in ["user"] if kind_of(name) in WITHOUT_TOOLS else ["user", "tool"]:

        def ids_of(content, role=role):
            message = form.as_text({"role": role, "name": "tell2", "content": content})
            return form.encoder.encode(form.render_between_turns([message]), 10**5)

        ids, calm = ids_of(f"a{spelled}b"), ids_of("a§b")
        added = tokenizer.added_tokens_decoder
        assert [id for id in ids if id in added] == [id for id in calm if id in added]
        escaped = json.dumps(spelled, ensure_ascii=False)[1:-1]
        assert form.decode(ids) in [form.decode(calm).replace("§", x) for x in (spelled, escaped)]


STOCK = {"name": "save_file", "arguments": {"code": "a b", "flag": True}}
ARGUMENTS = json.dumps(STOCK["arguments"])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (
            "llama3_json",
            f'<|python_tag|>{{"type": "function", "name": "save_file", "parameters": {ARGUMENTS}}}',
        ),
        ("llama3_json", f'<|python_tag|>{{"parameters": {ARGUMENTS}, "name": "save_file"}}'),
        ("llama3_json", json.dumps({"type": "function", "function": STOCK})),
        ("llama3_json", f"<function=save_file>{ARGUMENTS}</function>"),
        ("llama3_json", "[save_file(code='a b', flag=True)]"),
        ("llama3_json", '<|python_tag|>save_file.call(code="a b", flag=True)'),
        ("mistral", f"[TOOL_CALLS]save_file[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"),
        ("mistral_nemo", f"[TOOL_CALLS]{json.dumps([STOCK | {'id': 'a1b2c3d4e'}])}"),
        ("olmo3", '<function_calls>save_file(code="a b", flag=true)</function_calls>'),
        ("phi4_mini_json", f"functools{json.dumps([STOCK])}"),
        ("phi4_mini_json", f"<|tool_call|>{json.dumps([STOCK])}<|/tool_call|>"),
        (
            "openai",
            f"<|channel|>commentary to=functions.save_file <|constrain|>json<|message|>{ARGUMENTS}",
        ),
    ],
)
def test_spellings_that_no_template_here_writes(parser, text):
    form = format_of("qwen2_5", tool_parser=parser)
    message, _ = form.parse(messages.Completion(sampled(form, text), stopped=True), "", TOOLS)
    [call] = message["tool_calls"]
    assert (call["function"], message["content"]) == (STOCK, "")
    assert call.get("id") == ("a1b2c3d4e" if "mistral" in parser else None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", "<think>Hm.</think>\n<answer>4</answer>"),  # its template has no thinking
        ("qwen2_5", "    return 4\n"),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
    ],
)
def test_an_answer_stays_as_it_was_written(name, text):
    form = format_of(name)
    read = form.parse(messages.Completion(sampled(form, text), stopped=True), "", TOOLS)
    assert read == ({"role": "assistant", "content": text}, False)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"$ref": "#/$defs/Name"}, "[1]", "[1]"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
    ],
)
def test_an_argument_in_tags_follows_its_schema(schema, text, value):
    form = format_of("qwen3_6")
    parameters = {"properties": {"x": schema}, "$defs": {"Name": {"type": "string"}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    call = (
        f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    message, _ = form.parse(messages.Completion(sampled(form, call), stopped=True), "", tools)
    [got] = message["tool_calls"][0]["function"]["arguments"].values()
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("gemma4", "<|channel>thought\nIs it 7?\n<channel|>42", "42"),
        ("qwen3", "<think>\nIs it 7?\n</think>42", "<think>\nIs it 7?\n</think>42"),  # as in TRL
    ],
)
def test_a_single_turns_thoughts_never_run_into_its_answer(name, text, content):
    form = format_of(name)
    ids = sampled(form, text)
    case = SimpleNamespace(ids=ids, text=form.decode(ids, skips_special=True), prompt_text="")
    assert SingleTurns(form.encoder, form._request).message_of(case, [])["content"] == content
