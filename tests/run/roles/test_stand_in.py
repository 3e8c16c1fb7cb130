"""Whole runs on the stand-in for a GPU, which tests/stand_in/stand_in.h describes."""

import json

import pytest
import torch

from oracles import token_logprobs
from runs import BUILD, HYBRID, finish, sample_of
from tiny_models import load_model, make_model

pytestmark = pytest.mark.cuda_build


@pytest.fixture
def gpu(project):
    project.program = BUILD / "cohort_stand_in"
    project.environment["STAND_IN_COUNTS"] = "counts"
    return project


def counted(gpu, name, index=0):
    """What the process on one GPU counted, in each run so far."""
    lines = map(json.loads, (gpu.folder / "counts").read_text().splitlines())
    return list({line["process"]: line[name] for line in lines if line["gpu"] == index}.values())


def assert_same_gradient(run, other, tolerance, step=1):
    """After one step, Adam's first moment is a tenth of the clipped gradient."""
    states = run.state(step), other.state(step)
    names = [name for name in states[0] if name.startswith("exp_avg/")]
    ours, theirs = (torch.cat([state[name] for name in names]) for state in states)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_the_reference_ops_train_as_on_the_cpu(gpu):
    options = ("kernels=reference", "grpo.beta=0.1", "checkpoint.every=1", "precision.mode=fp32")
    run = gpu.train(*options)
    on_cpu = gpu.train(*options, "device=cpu", output="cpu")
    assert "GPU 0, Stand-in" in run.log("rank-0")
    assert "on GPUs)" in run.stderr
    assert "on the CPU)" in on_cpu.stderr
    assert "GPU" not in on_cpu.log("rank-0")
    assert [s["completion_ids"] for s in run.samples] == [
        s["completion_ids"] for s in on_cpu.samples
    ]
    for name in ("loss", "kl", "grad_norm", "entropy"):
        assert run.column(name) == pytest.approx(on_cpu.column(name), rel=1e-4, abs=1e-6)
    assert_same_gradient(run, on_cpu, 1e-5)


def test_the_reference_ops_compute_in_bf16(gpu, tiny_model):
    run = gpu.train("kernels=reference", "steps=1")
    assert run.metrics[0]["logprob_gap/max"] < TOLERANCES["bf16-mixed"]
    assert run.metrics[0]["grad_norm"] > 0
    model = load_model(tiny_model)
    errors = [token_logprobs(model, s) - torch.tensor(s["logprobs"]) for s in run.samples]
    assert 10 * TOLERANCES["fp32"] < torch.cat(errors).abs().max() < TOLERANCES["bf16-mixed"]


# Of log-probs against fp32 transformers: some roundings of logits that reach about 4.
TOLERANCES = {
    "bf16-mixed": 0.1,
    "fp16-mixed": 0.02,
    "fp8-mixed": 0.7,
    "fp32": 1e-4,
    "bf16-pure": 0.1,
}


@pytest.mark.parametrize(
    ("mode", "lora"),
    sample_of(
        [(mode, lora) for mode in TOLERANCES for lora in (0, 4)],
        0,
        always=[("bf16-mixed", 0), ("fp8-mixed", 4)],
    ),
)
def test_the_tuned_ops_sample_as_transformers_with_one_wait_for_each_pass(gpu, mode, lora):
    folder = make_model(gpu.folder / "qwen", "qwen3", head_dim=16, attention_bias=True)
    options = ("model.path=qwen", f"precision.mode={mode}", f"model.lora.rank={lora}")
    options += ("precision.initial_scale_power=8",) * (mode == "fp16-mixed")
    first = gpu.train(*options, "steps=1", "learner.micro_batch_tokens=60", output="first")
    run = gpu.train(*options, "steps=2", "learner.micro_batch_tokens=60")
    model = load_model(folder)
    for sample in first.samples:
        expected = token_logprobs(model, sample).tolist()
        assert sample["logprobs"] == pytest.approx(expected, abs=TOLERANCES[mode])
    assert max(run.column("logprob_gap/max")) < TOLERANCES[mode]
    assert run.column("skipped_updates") == [0, 0]

    # Loading and saving wait alike in both runs. The gradient's report and the update's wait once.
    one_step, two_steps = counted(gpu, "waits")
    assert two_steps - one_step == run.metrics[1]["completions/max_length"] + 2


def test_a_mesh_and_a_worker_train_as_one_rank_and_a_cpu_resumes(gpu):
    gpu.environment["STAND_IN_GPUS"] = "5"
    options = ("precision.mode=fp32", "checkpoint={every: 1, keep: all}")
    run = gpu.train(*options, HYBRID, "rollout.workers=1")
    assert "GPU 4" in run.log("worker-0")
    assert run.log("worker-0").count("by broadcast") >= 1
    assert "failed" not in run.log("worker-0")
    assert max(run.column("logprob_gap/max")) < 1e-5
    assert_same_gradient(run, gpu.train(*options, "steps=1", "device=cpu", output="cpu"), 1e-5)
    assert gpu.train(*options, "steps=3", "device=cpu").checkpoints == [1, 2, 3]


def test_a_worker_keeps_its_graphs_and_no_weight_of_a_broadcast_visits_the_host(gpu):
    gpu.environment["STAND_IN_GPUS"] = "2"
    options = ("rollout.workers=1", "grpo.minibatches=2", "optimizer.learning_rate=1e-2")
    gpu.train(*options, "steps=1", output="first")
    run = gpu.train(*options, "steps=4")
    assert "version 3 by broadcast" in run.log("worker-0")
    assert max(run.column("logprob_gap/max")) < TOLERANCES["bf16-mixed"]
    first, longer = counted(gpu, "captures", 1)
    assert 0 < first == longer

    # Loading and saving are alike in both runs. Beyond those, the worker's host gets three doubles
    # for each token, and each host 8 bytes for each buffer's checksum and a few sums.
    tokens = sum(len(sample["completion_ids"]) for sample in run.samples if sample["step"] > 1)
    for index, for_tokens in enumerate([0, 24 * tokens]):
        first, longer = counted(gpu, "bytes_to_host", index)
        assert 0 < longer - first - for_tokens < 3 * 256


@pytest.mark.parametrize(
    "mode", sample_of([(mode,) for mode in TOLERANCES], 0, always=[("bf16-mixed",)])
)
def test_an_optimizer_on_the_host_trains_as_on_the_gpu_and_resumes_there(gpu, mode):
    options = (f"precision.mode={mode}", "checkpoint={every: 1, keep: all}")
    options += ("precision.initial_scale_power=8",) * (mode == "fp16-mixed")
    on_gpu = gpu.train(*options, "steps=2", output="on_gpu")
    run = gpu.train(*options, "steps=2", "learner.offload_optimizer=true")
    assert [s["completion_ids"] for s in run.samples] == [
        s["completion_ids"] for s in on_gpu.samples
    ]
    for name, expected in on_gpu.state(1).items():
        torch.testing.assert_close(run.state(1)[name], expected)
    assert_same_gradient(run, on_gpu, 1e-2, step=2)
    assert gpu.train(*options, "steps=3").checkpoints == [1, 2, 3]


def test_a_worker_on_the_ranks_gpu_gets_its_weights_over_zeromq(gpu):
    assert "has 1 visible GPU, but needs 2" in gpu.refusal("rollout.workers=1")
    run = gpu.train("rollout.workers=1", "device=cuda", "steps=3", "optimizer.learning_rate=1e-6")
    assert "by broadcast" not in run.log("worker-0")
    assert "fetch it over ZeroMQ" not in run.stderr
    assert 0 < run.column("sync/bytes")[1] < 20_000  # a delta
    assert max(run.column("logprob_gap/max")) < 0.1


def test_what_a_gpu_cannot_do_is_refused(gpu):
    gpu.environment["STAND_IN_CAPABILITY"] = "80"
    assert "8.0, but fp8-mixed needs 8.9" in gpu.refusal("precision.mode=fp8-mixed")
    gpu.environment["STAND_IN_GPUS"] = "0"
    assert "no GPU is visible" in gpu.refusal("device=cuda")
    gpu.program = BUILD / "cohort"
    assert "device is cuda, but" in gpu.refusal("device=cuda")


def test_running_out_of_memory_names_the_keys_to_lower(gpu):
    gpu.environment["STAND_IN_BYTES"] = "700000"
    assert "learner.micro_batch_tokens" in gpu.train(status=1).stderr
    stdout, _ = finish(gpu.start("check", gpu.config, "learner.ranks=2"))
    assert "GPU memory of each rank (2): about " in stdout  # estimate_test.cc has the figures
    assert "over the 0.00 GiB of this machine's GPU. To fit, set model.lora.rank" in stdout
    assert "train would refuse: This machine has 1 visible GPU" in stdout


@pytest.mark.processes
def test_the_version_names_what_the_build_has(project):
    lines = project.run("--version")[0].splitlines()
    assert lines[1] == f"PyTorch {torch.__version__.split('+')[0]}"
    if torch.version.cuda:
        assert lines[2] == f"CUDA {torch.version.cuda}"
        assert lines[3].startswith("NCCL 2.")
    else:
        assert lines[2] == "No CUDA, no NCCL"
    assert lines[-1].startswith("Instruction sets: ")
