"""The ids are those of the model's own files, and a trained model's folder gives them again."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import jinja2
import pytest
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from cohort.errors import InputError
from cohort.messages import FetchPrompts, ModelFound, Score
from cohort.tokenizer import load_tokenizer, tokenizer_digests
from runs import TIMEOUT_S
from scripted_turns import advance_until
from tiny_models import make_model

BOS, EOS, TURN = "<|bos|>", "<|eos|>", "<|turn|>"
TEXTS = ["Is the cat on the mat ?", " it 's 12345 , no\n\n  yes", "été\tthe end .", "a"]
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ CONTENT }}<|eos|>{% endfor %}"
TURNS += "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
TEMPLATES = [
    TURNS.replace("CONTENT", "m.content"),
    "{{ bos_token }}" + TURNS.replace("CONTENT", "m.content | trim"),
    TURNS.replace("CONTENT", "m.content if m.content is string else ''"),
    TURNS.replace("CONTENT", "'calls' if 'tool_calls' in m else m.content"),
]
TOKENIZER_CLASSES = [
    "LlamaTokenizerFast",
    "LlamaTokenizer",
    "Qwen2Tokenizer",
    "GPT2Tokenizer",
    "PreTrainedTokenizerFast",
    "TokenizersBackend",
]
FORMS = {
    "messages": lambda text: [{"role": "user", "content": text}],
    "parts": lambda text: [
        {
            "role": "user",
            "content": [{"type": "text", "text": part} for part in (text[:3], text[3:])],
        }
    ],
    "padded": lambda text: [{"role": "user", "content": text, "tool_calls": None}],
    "json": lambda text: json.dumps([{"role": "user", "content": text}]),
    "repr": lambda text: repr([{"role": "user", "content": text}]),
    "plain": lambda text: text,
    "templated": lambda text: BOS + text,
}


def make_backend(layout, adds_bos, size=290):
    """Trains a small tokenizer: byte-level as in GPT-2 or Llama 3, or SentencePiece-style as in
    Llama 2 or Mistral."""
    backend = Tokenizer(models.BPE(byte_fallback=layout.startswith("pieces")))
    alphabet = []
    if layout.startswith("bytes"):
        alphabet, backend.decoder = pre_tokenizers.ByteLevel.alphabet(), decoders.ByteLevel()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=layout == "bytes, spaced")
        if layout == "bytes, split":
            split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+|."), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
            )
    elif layout == "pieces, legacy":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=size if alphabet else size - 230,
        special_tokens=[BOS, EOS, TURN],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([*TEXTS, "user\nassistant\n"] * 2, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            f"{BOS} $A", special_tokens=[(BOS, 0)]
        )
    return backend


def write_tokenizer(folder, backend, template, rng):
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": rng.choice(TOKENIZER_CLASSES),
        "bos_token": BOS,
        "eos_token": EOS,
    }
    settings |= rng.choice([{}, {"add_bos_token": True}, {"add_bos_token": False}])
    settings |= rng.choice([{}, {"legacy": True}, {"clean_up_tokenization_spaces": True}])
    settings |= rng.choice(
        [{}, {"additional_special_tokens": [TURN]}, {"extra_special_tokens": [TURN]}]
    )
    if rng.random() < 0.5:
        settings["chat_template"] = template
    else:
        (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(
        json.dumps({"model_type": rng.choice(["llama", "mistral", "qwen3"])})
    )


def make_case(folder, seed):
    """Returns the model, the tokenizer.json that counts, and its template."""
    rng = random.Random(seed)
    layout = rng.choice(["bytes", "bytes, spaced", "bytes, split", "pieces", "pieces, legacy"])
    backend, template = make_backend(layout, rng.random() < 0.6), rng.choice(TEMPLATES)
    base, adapter = folder / "base", folder / "adapter"
    holder = rng.choice(["model", "base", "adapter", "adapter, but for its settings"])
    write_tokenizer(
        base, make_backend(layout, False, 280) if "adapter" in holder else backend, template, rng
    )
    if holder == "model":
        return ModelFound(str(base), "", None, ""), backend, template
    adapter.mkdir()
    if holder == "adapter":
        template = rng.choice(TEMPLATES)
        write_tokenizer(adapter, backend, template, rng)
        (adapter / "config.json").unlink()
    elif holder != "base":
        backend.save(str(adapter / "tokenizer.json"))
    return ModelFound(str(base), "", str(adapter), ""), backend, template


def reference_ids(backend, template, form, text):
    """Returns a prompt's expected ids, computed with `tokenizers` and Jinja alone."""
    if form in ("plain", "templated"):
        return backend.encode(FORMS[form](text), add_special_tokens=form == "plain").ids
    messages = FORMS["messages"](text)
    rendered = (
        jinja2.Environment(keep_trailing_newline=True)
        .from_string(template)
        .render(messages=messages, add_generation_prompt=True, bos_token=BOS)
    )
    return backend.encode(rendered, add_special_tokens=False).ids


RELOAD = """
import json, sys
sys.modules["torch"] = None
import transformers
def ids(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": text}] for text in texts]
    plain = tokenizer(texts)
    templated = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    return [plain.input_ids, templated.input_ids, tokenizer.eos_token_id, sorted(plain)]
folders, texts = json.load(sys.stdin)
print(json.dumps([transformers.__version__[0], [ids(folder, texts) for folder in folders]]))
"""


def reload_in_transformers(version, folders):
    path = {"PYTHONPATH": str(Path(sys.prefix, "apart")), "USE_TORCH": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", RELOAD],
        input=json.dumps([folders, TEXTS]).encode(),
        env=os.environ | (path if version == "4" else {}),
        timeout=TIMEOUT_S,
    )
    found, results = json.loads(output)
    assert found == version
    return results


@pytest.mark.long
@pytest.mark.parametrize("cases", [16, 300])
def test_any_layout_gives_its_own_ids_in_a_run_and_in_transformers_4_and_5(
    make_task, tmp_path, cases
):
    prompts = [(form, text) for form in FORMS for text in TEXTS]
    rows = [{"prompt": FORMS[form](text)} for form, text in prompts]
    expected = {}
    for seed in range(cases):
        model, backend, template = make_case(tmp_path / str(seed), seed)
        task = make_task(rows, model=model, shuffle=False)
        fetched = task.prompts.fetch(FetchPrompts(0, 0, len(rows))).prompts
        for prompt, (form, text) in zip(fetched, prompts, strict=True):
            assert prompt.ids == reference_ids(backend, template, form, text), (seed, form, text)
            assert prompt.ids.count(0) <= 1

        answers, completion = (
            task.sent,
            backend.encode(TEXTS[1] + EOS, add_special_tokens=False).ids,
        )
        task.score(Score(1, 0, 0, [completion] * 2, fetched[0].ids))
        advance_until(answers.__len__)
        assert answers[0].prompt == backend.decode(fetched[0].ids, skip_special_tokens=False), seed
        assert answers[0].completions[0] == backend.decode(completion), seed
        task.scorer.pool.close()

        saved = tmp_path / str(seed) / "saved"
        task.save(str(saved))
        (saved / "config.json").write_bytes(Path(model.folder, "config.json").read_bytes())
        ids = [
            [reference_ids(backend, template, form, text) for text in TEXTS]
            for form in ("plain", "messages")
        ]
        expected[str(saved)] = [*ids, backend.token_to_id(EOS), ["attention_mask", "input_ids"]]
    for version in "45":
        assert (
            dict(zip(expected, reload_in_transformers(version, [*expected]), strict=True))
            == expected
        )


def test_special_tokens_that_are_left_to_the_class(tmp_path):
    backend = Tokenizer(models.BPE({"a": 0, "<s>": 1, "</s>": 2}, []))
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    model = ModelFound(str(tmp_path), "", None, "")
    tokenizer = load_tokenizer(model, None)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)) == (1, 2, 3)
    # AutoTokenizer adds an <unk>, and a checkpoint may hold the digest of that.
    assert len({*tokenizer_digests(tokenizer, model, None, resumes=True)}) == 2


def test_what_the_model_would_not_read_is_refused(make_task, tmp_path):
    image = {"role": "user", "content": [{"type": "image", "text": None}]}
    with pytest.raises(InputError, match=r"rows.jsonl:1: a message holds .* cannot read"):
        make_task([{"prompt": [image]}])
    template = tmp_path / "picky.jinja"
    template.write_text(
        "a{% for m in messages if m.role == 'user' %}{{ m.content | lower }}{% endfor %}"
    )
    options = {"chat_template": str(template)}
    assert make_task([{"prompt": FORMS["messages"]("B")}], **options).prompts.render(0).text == "ab"
    with pytest.raises(InputError, match="leaves out the last message, whose role is 'human'"):
        make_task([{"prompt": [{"role": "human", "content": "b"}]}], **options)


def test_text_that_only_looks_like_messages_stays_text(make_task):
    assert make_task([{"prompt": '[{"a": 1}]'}]).prompts.render(0).text == '[{"a": 1}]'
    text = FORMS["json"]("a")
    assert make_task([{"prompt": text}], chat=False).prompts.render(0).text == text


def test_a_model_with_only_sentencepieces_file_trains_on_its_ids(project):
    import sentencepiece

    model = make_model(project.folder / "m", vocab_size=300, bos_token_id=1, eos_token_id=2)
    (model / "tokenizer.json").unlink()
    with (model / "tokenizer.model").open("wb") as file:  # as Llama 2's was made
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "unk_token": "<unk>"}
    project.write("m/tokenizer_config.json", json.dumps(settings))
    project.write("rows.jsonl", json.dumps({"prompt": TEXTS[0]}))
    ids = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model")).encode(TEXTS[0])
    assert project.train("model.path=m", "steps=1").samples[0]["prompt_ids"] == [1, *ids]
