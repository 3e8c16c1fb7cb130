"""Independent trainers that replay the batches of a run's samples.jsonl."""

import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from families import name_in_checkpoint
from tiny_models import load_model, make_tokenizer

# With these an update is g / (|g| + 1), so the weights show the raw gradient g.
REVEALING = "optimizer={learning_rate: 1, betas: [0, 0], eps: 1, max_grad_norm: 0}"
FP32 = "model.path=model", "precision.mode=fp32"
# Adam's first moment is then the last gradient. The large eps keeps rounding from deciding a step.
ADAM = "optimizer={learning_rate: 0.01, betas: [0, 0.9], eps: 1.0e-3, max_grad_norm: 0}"


def revealed_gradient(before, after):
    updates = {name: before[name].double() - after[name].double() for name in after}
    return {name: update / (1 - update.abs()) for name, update in updates.items()}


def assert_close(actual, expected, atol):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, check_dtype=False)


def of_step(samples, step):
    return [sample for sample in samples if sample["step"] == step]


def token_logprobs(model, sample, temperature=1.0, vocab_size=None):
    prompt, completion = sample["prompt_ids"], sample["completion_ids"]
    model = model.at(sample) if hasattr(model, "at") else model  # one that is shown images
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    logprobs = (logits[:, :vocab_size] / temperature).log_softmax(-1)
    return logprobs[range(len(completion)), completion]


def assert_logprobs(model, samples, tolerance=1e-4):
    for sample in samples:
        expected = token_logprobs(model, sample).tolist()
        assert sample["logprobs"] == pytest.approx(expected, abs=tolerance)


def assert_gradient(run, step, expected, tolerance=1e-4):
    state = run.state(step)
    ours = {name[8:]: state[name] for name in state if name.startswith("exp_avg/")}
    is_gpt_oss = any(name.endswith("experts.down_proj_bias") for name in expected)
    theirs = {
        name_in_checkpoint(name): (grad.mT if is_gpt_oss and grad.dim() == 3 else grad).flatten()
        for name, grad in expected.items()
    }
    assert ours.keys() == theirs.keys()
    for name, grad in theirs.items():
        # A bias of the keys may have no gradient but rounding's.
        assert (ours[name] - grad).norm() < tolerance * (grad.norm() + 0.01), name


def plain_gradient(model, samples):
    """The on-policy dapo gradient, by the formula, in the model's dtype."""
    tokens = sum(sum(sample["mask"]) for sample in samples)
    gain = sum(
        sample["advantage"] * (token_logprobs(model, sample) * torch.tensor(sample["mask"])).sum()
        for sample in samples
    )
    (-gain / tokens).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def replay_in_trl(model_folder, samples, minibatches=1, generation_batches=1, **settings):
    """Returns the model after the last step, and each update's log and gradients."""
    # Here, since they take seconds to import, and most of pytest's workers never need them.
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    updates = minibatches * settings.get("num_iterations", 1)
    steps = samples[-1]["step"]
    size = len(of_step(samples, 1))
    groups = len({sample["group"] for sample in of_step(samples, 1)})
    gradients = []

    parts = iter(range(0, len(samples), size // generation_batches))
    batch = []

    def rollout(prompts, trainer):
        batch[:] = samples[(first := next(parts)) : first + size // generation_batches]
        keys = "prompt_ids", "completion_ids", "logprobs"
        return {key: [s[key] for s in batch] for key in keys} | {
            "env_mask": [s["mask"] for s in batch]
        }

    def recorded(name):
        def reward(**_):
            return [sample["rewards"][name] for sample in batch]

        reward.__name__ = name
        return reward

    class KeepGradients(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append({name: p.grad.clone() for name, p in model.named_parameters()})

    with tempfile.TemporaryDirectory() as scratch:
        defaults = {
            "output_dir": scratch,
            "max_steps": steps * updates,
            "steps_per_generation": minibatches,
            "gradient_accumulation_steps": generation_batches,
            "per_device_train_batch_size": size // minibatches // generation_batches,
            "num_generations": size // groups,
            "loss_type": "dapo",
            "lr_scheduler_type": "constant",
            "optim": "adamw_torch",
            "bf16": False,
            "use_cpu": True,
            "gradient_checkpointing": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        trainer = GRPOTrainer(
            load_model(model_folder),
            reward_funcs=[recorded(name) for name in samples[0]["rewards"]],
            args=GRPOConfig(**defaults | settings),
            train_dataset=Dataset.from_dict({"prompt": ["unused"] * (steps * groups)}),
            processing_class=make_tokenizer(),
            rollout_func=rollout,
            callbacks=[KeepGradients()],
        )
        trainer.remove_callback(PrinterCallback)
        # TRL would shuffle the batch before it cuts the minibatches.
        with patch("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch):
            trainer.train()
    logs = trainer.state.log_history[: steps * updates]
    return SimpleNamespace(model=trainer.model, logs=logs, gradients=gradients)
