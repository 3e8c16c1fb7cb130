"""Evaluation during a run, `cohort eval` and `cohort check`."""

import itertools
import json
import re
import statistics

import pytest
import torch
from datasets import Dataset

from oracles import of_step
from runs import PROGRAM, read_lines
from tiny_models import load_model

REWARDS = """
print("importing")
def spread(completion_ids): return [sum(ids) % 17 / 17 for ids in completion_ids]
"""


@pytest.fixture
def held_out(project):
    rows = [{"prompt": f"{n}*{n}=", "data_source": "odd" if n % 2 else "even"} for n in range(7)]
    project.write("eval.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    project.write("rewards.py", REWARDS)
    return "data.eval=eval.jsonl"


def test_evaluation_leaves_the_run_unchanged_and_its_figures_follow_from_its_samples(
    project, held_out
):
    settings = (
        "eval={every: 2, num_generations: 3, temperature: 0.7, max_rows: 6, pass_threshold: 0.6}"
    )
    run = project.train("steps=3", held_out, settings, "rollout.workers=2")
    plain = project.train("steps=3", output="plain")
    assert run.samples == plain.samples
    torch.testing.assert_close(run.state(3), plain.state(3), rtol=0, atol=0)

    lines = {line["step"]: line for line in run.metrics if "eval/reward" in line}
    assert list(lines) == [0, 2, 3] and run.column("step") == [0, 1, 2, 3]
    for step, line in lines.items():
        samples = of_step(read_lines(run.folder / "eval_samples.jsonl"), step)
        assert [(s["row"], s["version"]) for s in samples] == [
            (row // 3, step) for row in range(18)
        ]
        rewards = [sample["reward"] for sample in samples]
        assert line["eval/rewards/spread/mean"] == pytest.approx(statistics.mean(rewards))
        groups = list(itertools.batched(rewards, 3, strict=True))
        assert line["eval/odd/reward"] == pytest.approx(statistics.mean(sum(groups[1::2], ())))
        for k in (1, 2, 3):
            draws = [
                max(draw) >= 0.6 for group in groups for draw in itertools.combinations(group, k)
            ]
            assert line[f"eval/pass@{k}"] == pytest.approx(statistics.mean(draws))

    stdout = project.run("eval", "run.yaml", held_out, settings, "model.path=out/model")[0]
    assert json.loads(stdout) == {
        name: value for name, value in lines[3].items() if name.startswith("eval/")
    }


def test_greedy_evaluation_is_transformers_own_and_epochs_decide_the_steps(
    project, held_out, tiny_model
):
    run = project.train("epochs=0.6", held_out, "precision.mode=fp32", "rollout.temperature=2")
    assert run.column("step") == [0, 1, 2, 3]
    model = load_model(tiny_model)
    for sample in of_step(read_lines(run.folder / "eval_samples.jsonl"), 0):
        prompt = torch.tensor([sample["prompt_ids"]])
        ids = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
        assert sample["completion_ids"] == ids.tolist()


def test_check_warns_of_rows_that_are_too_long(project):
    project.write("rows.jsonl", '{"prompt": "a"}\n{"prompt": "a b c d e f g h"}')
    options = "data={eval: rows.jsonl, max_prompt_tokens: 4}"
    output = "".join(project.run("check", "run.yaml", options))
    for key in ("data.train", "data.eval"):
        warning = (
            f"1 of the 2 rows read from {key} are left out, as their prompts are over 4 tokens"
        )
        assert warning in output


def test_check_shows_a_prompt_rewards_and_memory_and_refuses_a_reward_that_fails(project):
    project.write("chat.jinja", "{% for m in messages %}say {{ m.content }}\n{% endfor %}go")
    options = ["data={shuffle: false, chat: true, chat_template: chat.jinja}", "rollout.workers=2"]
    stdout = project.run("check", "run.yaml", *options, "rollout.stop=['\\n']")[0]
    for text in (
        "12 rows",
        r'Stop strings, in JSON: ["\\n"]',
        "  say 0+0=\n  go\n",
        "Reward spread: ",
        "each rank (1)",
        "each worker (2)",
    ):
        assert text in stdout
    assert not (project.folder / "runs").exists()
    project.write("rows.jsonl", '{"prompt": "a", "Ship - City": "x"}')
    project.write("rewards.py", "def spread(completions, ship_city):\n  completions[0].strip()")
    stderr = project.run("check", "run.yaml", "data.chat=true", status=2)[1]
    assert "no attribute 'strip', at line 2" in stderr and "Warning" not in stderr
    assert 'its text is [0]["content"]' in stderr


@pytest.mark.long
def test_check_leaves_out_the_mapped_pages_of_a_dataset(project):
    project.use_processes_of(PROGRAM)
    dataset = Dataset.from_dict({"prompt": ["a"] * 2**13, "raw": [bytes(2**16)] * 2**13})
    dataset.save_to_disk(project.folder / "half_a_gib")
    stdout = project.run("check", "run.yaml", "data.train=half_a_gib")[0]
    assert 0 < float(re.search(r"(\S+) for the text worker", stdout)[1]) < 0.5
