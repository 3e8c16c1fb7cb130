"""The README's command, on the real model. Each case takes minutes."""

import json
import statistics

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from runs import ROOT

pytestmark = [pytest.mark.long, pytest.mark.processes]

EXAMPLE = '"Send Bob 3 cups." is {"name": "Bob", "item": "cups", "count": 3} in JSON.'
# None of these words is in the training data.
NAMES = "Lena Omar Nina Tom Karl Julia Max Emma Ivan Lucy".split()
ITEMS = "kettles socks drums pianos spoons gloves kites rugs ropes bowls".split()


def share_of_new_orders_written_right(folder):
    is_adapter = (folder / "adapter_config.json").exists()
    loader = AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    right = 0
    for index, (name, item) in enumerate(zip(NAMES, ITEMS, strict=True)):
        count = 7 + 9 * index
        prompt = f'{EXAMPLE} Now write "Send {name} {count} {item}." in JSON.'
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        reply = tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        right += reply == json.dumps({"name": name, "item": item, "count": count})
    return right / len(NAMES)


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ("quickstart", "seed=0"),
        ("quickstart", "seed=1"),
        ("quickstart", "seed=2"),
        ("quickstart", "precision.mode=fp32"),
        ("quickstart", "learner.ranks=2"),
        ("quickstart", "rollout.workers=1"),
        ("quickstart", "rollout={workers: 1, max_staleness: 1}"),
        ("quickstart", "rollout={workers: 1, max_staleness: 4}"),
        ("lora", "seed=0"),
    ],
)
def test_the_quickstart_learns(project, config, override):
    project.config = ROOT / "configs" / f"{config}.yaml"
    project.environment.clear()
    run = project.train(override, timeout_s=3600)
    exact = run.column("rewards/exact/mean")
    assert exact[0] < 0.1 and statistics.mean(exact[-5:]) >= 0.8
    assert {m["logprob_gap/max"] for m in run.metrics if m["staleness/max"] == 0} - {None} == {0}
    assert share_of_new_orders_written_right(run.folder / "model") >= 0.8
