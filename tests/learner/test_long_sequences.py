"""Prompts and completions of thousands of tokens, against transformers."""

import json
import random
import re
import string

import pytest
import torch

from oracles import REVEALING, assert_close, plain_gradient, revealed_gradient, token_logprobs
from tiny_models import load_model, make_endless_model


@pytest.mark.parametrize(
    ("prompt", "members", "length", "checkpointing"),
    [
        (2100, 3, 400, False),
        pytest.param(4096, 8, 200, False, marks=pytest.mark.long),
        pytest.param(7000, 3, 1192, True, marks=pytest.mark.long),
    ],
)
def test_a_long_prompt_is_computed_once_and_gives_the_gradient_of_transformers(
    project, prompt, members, length, checkpointing
):
    folder = make_endless_model(project.folder / "model", max_position_embeddings=8192)
    letters = random.Random(0).choices(string.ascii_lowercase, k=prompt - 1)  # and the BOS
    project.write("rows.jsonl", json.dumps({"prompt": "".join(letters)}))
    run = project.train(
        *("model.path=model", "steps=1", "precision.mode=fp32", REVEALING),
        f"rollout={{prompts_per_step: 1, num_generations: {members}}}",
        f"rollout.max_completion_length={length}",
        f"learner.activation_checkpointing={checkpointing}",
    )
    assert [(len(s["prompt_ids"]), len(s["completion_ids"])) for s in run.samples] == [
        (prompt, length)
    ] * members
    assert run.column("logprob_gap/max") == [0]
    passes, trained = map(int, re.search(r"for (\d+) passes over (\d+) tokens", run.logs).groups())
    inputs = prompt + members * (length - 1)
    assert passes > 1 and trained == inputs + passes - 1
    assert run.sampled_tokens == inputs

    model = load_model(folder, torch.float64, attention="sdpa")
    with torch.no_grad():
        expected = token_logprobs(model, run.samples[0])
    assert_close(torch.tensor(run.samples[0]["logprobs"]), expected, atol=1e-4)
    gradient = revealed_gradient(model.state_dict(), run.weights)
    assert_close(gradient, plain_gradient(model, run.samples), atol=1e-6)
