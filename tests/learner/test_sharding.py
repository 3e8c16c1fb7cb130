"""Runs with several rank processes, against one rank and against PyTorch's FSDP."""

import json
import os
import subprocess
import sys

import pytest

from oracles import REVEALING, assert_close, plain_gradient, revealed_gradient
from runs import HYBRID, ROOT, finish, sample_of
from tiny_models import load_model

MESHES = [HYBRID] + [
    f"learner={{ranks: {ranks}, {strategy}}}"
    for ranks in (2, 4)
    for strategy in (
        "sharding: hybrid_shard",
        "shard_size: 1",
        "sharding: full_shard",
        "sharding: shard_grad_op",
        "sharding: no_shard",
    )
]

# Only the first group differs within itself, and it has two completions for up to four ranks.
ONE_GROUP = "def spread(completion_ids, answer): return [0, int(answer[0] == 0)]"


@pytest.mark.parametrize(
    ("mesh", "empty_shares"), sample_of([(m, empty) for m in MESHES for empty in (False, True)], 3)
)
def test_each_mesh_gives_the_plain_gradient(project, tiny_model, mesh, empty_shares):
    options = [mesh, REVEALING, "steps=1", "precision.mode=fp32", "learner.micro_batch_tokens=30"]
    if empty_shares:
        project.write("rewards.py", ONE_GROUP)
        options += ["rollout.num_generations=2", "data.shuffle=false"]
    run = project.train(*options)
    model = load_model(tiny_model).double()
    assert run.metrics[0]["grad_norm"] > 0.1
    gradient = revealed_gradient(model.state_dict(), run.weights)
    assert_close(gradient, plain_gradient(model, run.samples), atol=1e-6)


@pytest.mark.long
def test_loss_and_gradient_norm_follow_pytorchs_fsdp(project, tiny_model):
    run = project.train(HYBRID, "steps=4", "precision.mode=fp32", "learner.micro_batch_tokens=30")
    script = [sys.executable, ROOT / "tests" / "fsdp_oracle.py"]
    ranks = [
        subprocess.Popen(
            [*script, str(rank), tiny_model, run.folder, project.folder / "meeting"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank in range(4)
    ]
    try:
        outputs = [finish(rank)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    expected = list(map(json.loads, outputs[0].splitlines()))
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx([e[name] for e in expected], rel=1e-4, abs=1e-6)
    assert min(run.column("sync/bytes")) > 0
