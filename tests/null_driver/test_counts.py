"""What a run asks of a GPU: the launches, waits and copies of docs/gpus.md."""

from collections import Counter
from dataclasses import replace

import pytest

from null_runs import of_kind, take_events, write_hollow_model
from runs import REWARDS, Run, children_of, finish, wait_until
from tiny_models import make_family
from workloads import Batch, Workload

pytestmark = pytest.mark.cuda_build


def decoding_pass(gpu, name, layers, **changes):
    """Returns the launches of a decoding pass of 256 sequences: those in its graph, and how many
    are outside."""
    workload = replace(Workload.named(name), batch=Batch(32, 8, 20, 5))
    folder = gpu.folder / f"{layers}-layers"
    options = write_hollow_model(folder, workload, num_hidden_layers=layers, **SMALL | changes)
    options += ["model.lora.targets=all-linear"] * (workload.lora_rank > 0)
    gpu.train(*options, "steps=1", output=f"out-{layers}")
    events = take_events(gpu)
    [capture] = of_kind(events, "capture")
    *_, before, last = of_kind(events, "replay")
    return Counter(capture["graph"]), last["launches"] - before["launches"]


# The heads are the published ones. Widths that choose no other kernel are small, for speed.
SMALL = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 128}
FEW_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 64}
QWEN3_5_MOE = FEW_EXPERTS | {"model_type": "qwen3_5_moe_text"}


@pytest.mark.parametrize(
    ("name", "changes", "card", "launches"),
    [
        ("1.5B/short", {}, 90, 12),
        ("1.5B/short/lora", {}, 90, 20),
        ("qwen3.5-0.8B/short", {}, 90, 11),
        ("experts/short/lora", FEW_EXPERTS, 90, 23),
        ("experts/short/lora", FEW_EXPERTS, 89, 21),
        ("qwen3.5-0.8B/short/lora", QWEN3_5_MOE, 90, 35),
    ],
)
def test_the_launches_of_a_layer_are_few_and_all_in_a_graph(gpu, name, changes, card, launches):
    gpu.environment |= {"NULL_DRIVER_SM": str(card), "COHORT_GPU_SELF_TEST": "0"}
    shallow, outside_shallow = decoding_pass(gpu, name, 4, **changes)
    deep, outside_deep = decoding_pass(gpu, name, 8, **changes)
    assert (deep - shallow).total() / 4 == launches, deep - shallow
    assert outside_deep == outside_shallow < 25


@pytest.mark.parametrize(("family", "for_each_pass"), [("qwen3_5", 1), ("qwen3_moe", 2)])
def test_the_host_waits_for_each_pass_and_twice_for_an_update(gpu, family, for_each_pass):
    make_family(gpu.folder / "model", family)
    waits = []
    for steps in (1, 2):  # loading and saving wait alike in both
        run = gpu.train("model.path=model", f"steps={steps}", output=f"out-{steps}")
        waits.append(len(of_kind(take_events(gpu), "wait")))
    passes = run.metrics[1]["completions/max_length"]
    assert waits[1] - waits[0] == for_each_pass * passes + 2


def train_with_a_worker(gpu, steps, output):
    """Holds the run back until its worker has connected. A late one would fetch over ZeroMQ, and
    compare a checksum of the host's with one that the null driver never computed."""
    waiting = "import os, time\nwhile not os.path.exists('gate'): time.sleep(0.01)\n"
    gpu.write("rewards.py", waiting + REWARDS)
    process = gpu.start_training("rollout.workers=1", f"steps={steps}", output=output)
    wait_until(lambda: (w := children_of(process).get("worker-0")) and w.net_connections("all"))
    gate = gpu.write("gate", "")
    finish(process)
    gate.unlink()
    return Run(gpu.folder / output)


def test_a_worker_keeps_its_graphs_and_no_weight_of_a_broadcast_visits_the_host(gpu):
    gpu.environment["NULL_DRIVER_GPUS"] = "2"
    train_with_a_worker(gpu, 1, "first")
    first = take_events(gpu)
    run = train_with_a_worker(gpu, 4, "out")
    longer = take_events(gpu)
    assert "version 3 by broadcast" in run.log("worker-0")
    assert 1 < len(of_kind(first, "capture", 1)) == len(of_kind(longer, "capture", 1))

    # Loading and saving are alike in both runs. Beyond those, the worker's host gets three doubles
    # for each token, and each host 8 bytes for each buffer's checksum and a few sums.
    tokens = sum(len(sample["completion_ids"]) for sample in run.samples if sample["step"] > 1)
    for index, for_tokens in enumerate([0, 24 * tokens]):
        before, after = (of_kind(e, "wait", index)[-1]["bytes_to_host"] for e in (first, longer))
        assert 0 < after - before - for_tokens < 3 * 256
