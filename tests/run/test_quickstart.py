"""The README's command, on the real model. Each case takes minutes."""

import json
import statistics

import pytest
from transformers import pipeline

from runs import ROOT

pytestmark = pytest.mark.long

EXAMPLE = '"Send Bob 3 cups." is {"name": "Bob", "item": "cups", "count": 3} in JSON.'
NEW_ORDERS = [("Lena", 7, "kettles"), ("Omar", 41, "socks"), ("Nina", 15, "drums")]


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ("quickstart", "seed=0"),
        ("quickstart", "seed=1"),
        ("quickstart", "seed=2"),
        ("quickstart", "precision.mode=fp32"),
        ("quickstart", "learner.ranks=2"),
        ("lora", "seed=0"),
    ],
)
def test_the_quickstart_learns(project, config, override):
    project.config = ROOT / "configs" / f"{config}.yaml"
    project.environment.clear()
    run = project.train(override, timeout_s=3600)
    exact = run.column("rewards/exact/mean")
    assert exact[0] < 0.1 and statistics.mean(exact[-5:]) >= 0.8
    assert set(run.column("logprob_gap/max")) - {None} == {0}

    generate = pipeline("text-generation", str(run.folder / "model"), dtype="float32")
    for name, count, item in NEW_ORDERS:
        prompt = f'{EXAMPLE} Now write "Send {name} {count} {item}." in JSON.'
        chat = [{"role": "user", "content": prompt}]
        reply = generate(chat, max_new_tokens=32, do_sample=False)[0]["generated_text"][-1]
        assert json.loads(reply["content"]) == {"name": name, "item": item, "count": count}
