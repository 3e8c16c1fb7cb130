"""What the tests need of bitsandbytes. It runs in a process of its own, since transformers and PEFT
would import it in every test, if they could see it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from runs import PROGRAM, Run
from tiny_models import make_tokenizer

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}


def run(folder, function, *arguments):
    """Calls one of the functions below, in that folder."""
    packages = folder / "packages"
    if not packages.exists():
        packages.mkdir()
        for each in Path(sys.prefix, "apart").glob("bitsandbytes*"):
            (packages / each.name).symlink_to(each)
    path = {"PYTHONPATH": os.pathsep.join([str(packages), *sys.path]), "HF_HUB_OFFLINE": "1"}
    path["COHORT_PROGRAM"] = str(PROGRAM)
    command = [sys.executable, __file__, function.__name__, json.dumps(arguments)]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr


def load(folder, **options):
    """In training mode, as some CPUs would otherwise multiply in bf16."""
    config = BitsAndBytesConfig(**NF4 | options)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, attn_implementation="eager"
    ).train()


def quantise(source, variants):
    """Saves the model with each variant's options as NAME, and with those values in fp32 as
    NAME-wide. There the experts are quantised too, if the name says so."""
    from bitsandbytes import functional

    for name, options in variants.items():
        model, wide = load(source, **options), AutoModelForCausalLM.from_pretrained(source).float()
        model.save_pretrained(name)
        for key, weight in model.named_parameters():
            state = getattr(weight, "quant_state", None)
            if weight.dim() == 3 and ".experts." in key and "experts" in name:
                weight, state = functional.quantize_4bit(weight.data, quant_type="nf4")
            if state:
                wide.get_parameter(key).data = functional.dequantize_4bit(weight.data, state)
        wide.save_pretrained(f"{name}-wide")
        for folder in name, f"{name}-wide":
            make_tokenizer().save_pretrained(folder)


def check_adapter(base, adapter, run_folder):
    """The run has trained that adapter for one step."""
    from peft import PeftModel

    from oracles import assert_gradient, assert_logprobs, plain_gradient

    model = PeftModel.from_pretrained(load(base), adapter, is_trainable=True)
    run = Run(Path(run_folder))
    assert_logprobs(model, run.samples)
    gradient = plain_gradient(model, run.samples).items()
    plain = {n.removeprefix("base_model.model.").replace(".default", ""): g for n, g in gradient}
    assert_gradient(run, 1, plain)


def train_as_in_trl(source, way):
    from datasets import Dataset
    from peft import LoraConfig, prepare_model_for_kbit_training

    from cohort import GRPOConfig, GRPOTrainer
    from oracles import assert_logprobs, of_step

    def lora():
        return LoraConfig(r=2, target_modules="all-linear")

    def make_trainer(steps):
        double = {"bnb_4bit_use_double_quant": True}
        config = {"quantization_config": BitsAndBytesConfig(**NF4 | double)}
        if way == "saved":
            load(source, **double).save_pretrained("saved")
            make_tokenizer().save_pretrained("saved")
        model = {"saved": "saved"}.get(way, source)
        args = GRPOConfig(
            "out",
            max_steps=steps,
            learning_rate=0.02,
            lr_scheduler_type="constant",
            max_completion_length=6,
            use_cpu=True,
            bf16=False,
            model_init_kwargs=config if way == "model_init_kwargs" else None,
        )
        return GRPOTrainer(
            prepare_model_for_kbit_training(load(source, **double)) if way == "object" else model,
            lambda completion_ids, **_: [sum(ids) % 17 for ids in completion_ids],
            args,
            Dataset.from_dict({"prompt": [f"{n}+{n}=" for n in range(9)]}),
            peft_config=lora(),
            **config if way == "argument" else {},
        )

    first = make_trainer(2)
    first.train()
    first.save_model("adapter")
    again = make_trainer(3)
    again.train(resume_from_checkpoint=True)
    assert first.model.is_loaded_in_4bit
    assert_logprobs(first.model.train(), of_step(again.run.samples, 3))

    rows, rewards = first.train_dataset, first.reward_funcs
    again.args.model_init_kwargs = first.args.model_init_kwargs = None
    reloaded = GRPOTrainer("adapter", rewards, first.args, rows)
    assert reloaded.model.config.quantization_config.bnb_4bit_use_double_quant
    wide = GRPOTrainer(source, rewards, again.args, rows, peft_config=lora())
    with pytest.raises(ValueError, match="another quantization_config"):
        wide.train(resume_from_checkpoint=True)


def go_on_with_experts(source, adapter):
    """`adapter` was trained over experts in NF4. Writes one that was not, as `wide`."""
    from datasets import Dataset
    from peft import LoraConfig

    from cohort import GRPOConfig, GRPOTrainer

    args = GRPOConfig("unused", max_steps=1, use_cpu=True, bf16=False)
    rest = lambda completions, **_: [], args, Dataset.from_dict({"prompt": ["a"]})
    with pytest.raises(ValueError, match="trained over experts in NF4"):
        GRPOTrainer(adapter, *rest)
    lora = LoraConfig(r=2, target_modules=["q_proj"])
    GRPOTrainer(load(source), *rest, peft_config=lora).save_model("wide")
    assert GRPOTrainer("wide", *rest).model.is_loaded_in_4bit


if __name__ == "__main__":
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
