"""Run folders with chosen curves, and the real `cohort compare` on them."""

import json

import numpy as np
import yaml

from runs import run_in_one_process


def rising(steps=50, height=1.0):
    return height * (1 - np.exp(-np.arange(steps) / (steps / 6)))


def write_run(folder, rewards, seed=0, settings=None, **columns):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(
        yaml.safe_dump({"seed": seed, "steps": 50} | (settings or {}))
    )
    columns = {"reward": rewards, "step_time": [2.0] * len(rewards)} | columns
    lines = (
        {"step": i + 1, "num_tokens": 100 * (i + 1)} | {k: v[i] for k, v in columns.items()}
        for i in range(len(rewards))
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def write_group(folder, height=1.0, settings=None, seeds=range(3), noise=0.01):
    for seed in seeds:
        chance = np.random.default_rng([seed, *folder.name.encode()])
        write_run(
            folder / f"seed={seed}",
            rising(height=height) + chance.normal(0, noise, 50),
            seed,
            settings,
        )
    return folder


def run_compare(*arguments, status=0):
    result = run_in_one_process("compare", *arguments)
    assert result.returncode == status, result.stderr
    assert result.stderr.count("\n") <= 2, result.stderr  # no traceback, and no warning
    return result
