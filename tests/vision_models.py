"""Tiny random models that read images, with their real chat templates and processors."""

import inspect
import json
import random

import torch
import transformers
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

import families
from tool_models import make_chat_tokenizer, template_of_trl

QWEN = {
    "tokens": ["<|im_end|>", "<|im_start|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "images": ("Qwen2VL", {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 400}}),
}
GEMMA4 = families.FAMILIES["wrapped gemma4"]
# The third token is the placeholder.
KINDS = {
    "idefics3": {
        "template": "idefics3",  # which takes no content that is plain text
        "tokens": ["<end_of_utterance>", "<|im_start|>", "<image>", "<fake_token_around_image>"],
        "images": (
            "Idefics3",
            {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}},
        ),
        "processor": {"image_seq_len": 4},
    },
    "qwen2_5_vl": QWEN | {"template": "qwen2_5_vl"},
    "qwen3_vl": QWEN | {"template": "qwen3_vl"},
    "qwen3_5": QWEN | {"template": "qwen3_5_nothink"},
    "gemma3": {
        "template": "gemma3",
        "tokens": ["<end_of_turn>", "<bos>", "<soft>", "<start_of_image>", "<end_of_image>"],
        "images": ("Gemma3", {"size": {"height": 8, "width": 8}}),
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "template": "gemma4",
        "tokens": [
            "<turn|>",
            "<bos>",
            "<|image|>",
            "<|image>",
            "<image|>",
            "<a>",
            "<b>",
            "<|video|>",
        ],
        "images": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}),
        "wrapper": {
            "text_config": GEMMA4["text_config"] | {"use_bidirectional_attention": "vision"},
            "vision_config": GEMMA4["vision_config"]
            | {"position_embedding_size": 80, "pooling_kernel_size": 2},
        },
    },
}


def make_vision_model(folder, name, dtype=torch.float32, added=(), **settings):
    """Returns its processor, which does without the part for videos."""
    kind = KINDS[name]
    tokens = kind["tokens"]
    tokenizer = make_chat_tokenizer(template_of_trl(kind["template"]), tokens, [*added])
    if "gemma" in name:
        named = zip(("image", "boi", "eoi", "boa", "eoa"), tokens[2:], strict=False)
        tokenizer._set_model_specific_special_tokens({f"{n}_token": each for n, each in named})
    key = "image_token_index" if name == "gemma3" else "image_token_id"
    wrapper = kind.get("wrapper", {}) | {key: tokenizer.convert_tokens_to_ids(tokens[2])}
    text = {"vocab_size": len(tokenizer), "initializer_range": 0.1, "max_position_embeddings": 2048}
    text |= {"eos_token_id": [tokenizer.eos_token_id, *range(200, 230)]} | settings
    model = families.make(f"wrapped {name}", text, **wrapper)
    for key, parameter in model.named_parameters():
        if "projection_weight" in key:  # which begins as zeros
            parameter.data.normal_()
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    family, options = kind["images"]
    getattr(transformers, f"{family}ImageProcessorPil")(**options).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(kind.get("processor", {})))

    processor = PROCESSOR_MAPPING[type(model.config)]
    lenient = type("Processor", (processor,), {"check_argument_for_proper_class": lambda *_: None})
    absent = {"video_processor", "feature_extractor"} & inspect.signature(
        processor
    ).parameters.keys()
    return lenient(
        image_processor=transformers.AutoImageProcessor.from_pretrained(folder),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
        chat_template=tokenizer.chat_template,
        **dict.fromkeys(absent) | kind.get("processor", {}),
    )


def noise(seed, width=12, height=8):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(3 * width * height)
    )


class Looking:
    """A model of transformers for the oracles, which give it only a sample's ids. `images` gives
    those of a sample, which the processor turns into the model's other inputs."""

    def __init__(self, model, processor, images):
        self.model, self.processor, self.images = model, processor, images
        self.named_parameters = model.named_parameters

    def at(self, sample):
        def forward(ids):
            inputs = {}
            if images := self.images(sample):
                text = self.processor.image_token + " "
                inputs = self.processor(
                    text=[text * len(images)], images=[images], return_tensors="pt"
                )
                is_image = (ids == self.model.config.image_token_id).long()
                inputs = {n: is_image if "type_ids" in n else v for n, v in inputs.items()}
                inputs["attention_mask"] = torch.ones_like(ids)
            self.model.base_model.rope_deltas = None
            names = inspect.signature(self.model.forward).parameters
            return self.model(
                **{n: v for n, v in inputs.items() if n in names} | {"input_ids": ids}
            )

        return forward
