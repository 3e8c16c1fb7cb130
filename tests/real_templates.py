"""The chat templates of real models, each with a tokenizer."""

import re
from pathlib import Path
from types import SimpleNamespace

from cohort import messages
from cohort.data.encoder import Encoder
from cohort.episodes.turn_format import TurnFormat
from cohort.hub import find_model
from cohort.tokenizer import load_tokenizer
from tool_models import make_chat_tokenizer, template_of_trl

# The templates do not say which of their tokens end a turn. These are from the models' settings.
EOS_TOKENS = """<|im_end|> <|eot_id|> <|eom_id|> <turn|> <|return|> <|call|> <|eot|> <|observation|>
<|END_OF_TURN_TOKEN|> <end_of_turn> <end_of_utterance> <\uff5cend▁of▁sentence\uff5c>""".split()
MORE_EOS_TOKENS = {"glm": ["<|user|>"], "gemma": ["<|tool_response>"], "phi": ["<|end|>"]}
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
]


def kind_of(name):
    return Path(name).name.removesuffix("_training")


def format_of(name, **options):
    """Of a model of the hub, or else of one of TRL's templates, with a token for each byte."""
    if "/" in name:
        found = find_model(messages.FindModel(name, weights=False))
        tokenizer, eos_ids = load_tokenizer(found, None), []
    else:
        template = template_of_trl(name)
        spelled = re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<end_of_\w+>|<\uff5c[^<>]+\uff5c>", template)
        more = [each for key, tokens in MORE_EOS_TOKENS.items() if key in name for each in tokens]
        ends = [token for token in EOS_TOKENS + more if token in spelled] or ["<eos>"]
        if kind_of(name) == "lfm2":
            spelled += ["<|tool_call_start|>", "<|tool_call_end|>"]
        special = [*dict.fromkeys([ends[0], "<bos>", *spelled])]
        tokenizer = make_chat_tokenizer(template, special, [])
        eos_ids = tokenizer.convert_tokens_to_ids(ends)
    return format_for(tokenizer, eos_ids, **options)


def format_for(tokenizer, eos_ids=(), **options):
    request = SimpleNamespace(
        data=SimpleNamespace(chat_template_kwargs="{}"),
        embedding_rows=len(tokenizer),
        tower=None,
        eos_ids=eos_ids,
        episodes=messages.EpisodeOptions(**options),
    )
    return TurnFormat(Encoder(tokenizer, request), request)
