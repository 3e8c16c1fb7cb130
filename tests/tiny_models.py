"""Random models and a tokenizer of single bytes, small enough to make in every test."""

import json
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import families

BOS, EOS = 0, 1
# A space, a line break and the two bytes of é, as byte-level tokenizers spell them.
TOKENS = ["<s>", "</s>", *"ĠĊÃ©", *string.ascii_lowercase, *string.digits, *"+-*/=?!.,:;()[]{}<"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ opening | default('') }}{% endif %}"
)


def make_tokenizer():
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def make_model(folder, family="llama", dtype=torch.float32, shard_size="1GB", **settings):
    defaults = {
        "vocab_size": len(TOKENS),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": [EOS, 6, 7, 8],  # several, so that completions differ in length
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **defaults | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # ones and zeros would hide a norm or a bias that is left out
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_family(folder, family, dtype=torch.float32, **options):
    """One of the table that gpu-check uses too."""
    settings = {"vocab_size": len(TOKENS), "initializer_range": 0.1}
    settings |= {"bos_token_id": BOS, "eos_token_id": [EOS, 6, 7, 8]}
    families.make(family, settings, **options).to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_endless_model(folder, **settings):
    """It has no EOS, so only a stop string ends a completion before the limit."""
    make_model(folder, eos_token_id=None, **settings)
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    return folder


def load_model(folder, dtype=torch.float32, attention="eager"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)


def edit_json(path, *removed, **changed):
    values = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in removed
    }
    path.write_text(json.dumps(values | changed))
