"""Whole runs on the stand-in for a GPU, which tests/stand_in/stand_in.h describes."""

import pytest
import torch
import yaml

from oracles import token_logprobs
from runs import BUILD, HYBRID, WHOLE_OBJECTIVE, finish, sample_of
from tiny_models import TOKENS, edit_json, load_model, make_family, make_model

pytestmark = pytest.mark.cuda_build(only=True)


@pytest.fixture
def gpu(project):
    project.program = BUILD / "cohort_stand_in"
    return project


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


def test_a_warm_up_and_the_whole_objective_train_as_on_the_cpu(gpu):
    gpu.environment["STAND_IN_GPUS"] = "2"
    make_family(gpu.folder / "model", "qwen3_moe")
    options = (*WHOLE_OBJECTIVE, "model.path=model", "precision.mode=fp32", "learner.ranks=2")
    run = gpu.train(*options, "learner.offload_optimizer=true")
    on_cpu = gpu.train(*options, "device=cpu", output="cpu")
    for ours, theirs in zip(run.metrics, on_cpu.metrics, strict=True):
        for name in {"warmup/loss", "loss", "kl", "aux_loss", "grad_norm"} & theirs.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6), name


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
def test_the_tuned_ops_sample_as_transformers(gpu, mode, lora):
    folder = make_model(gpu.folder / "qwen", "qwen3", head_dim=16, attention_bias=True)
    options = ("model.path=qwen", f"precision.mode={mode}", f"model.lora.rank={lora}")
    options += ("precision.initial_scale_power=8",) * (mode == "fp16-mixed")
    run = gpu.train(*options, "steps=2", "learner.micro_batch_tokens=60")
    model = load_model(folder)
    for sample in (sample for sample in run.samples if sample["step"] == 1):
        expected = token_logprobs(model, sample).tolist()
        assert sample["logprobs"] == pytest.approx(expected, abs=TOLERANCES[mode])
    assert max(run.column("logprob_gap/max")) < TOLERANCES[mode]
    assert run.column("skipped_updates") == [0, 0]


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


def test_a_workers_graphs_serve_the_weights_of_a_broadcast(gpu):
    gpu.environment["STAND_IN_GPUS"] = "2"
    options = ("rollout.workers=1", "grpo.minibatches=2", "optimizer.learning_rate=1e-2")
    run = gpu.train(*options, "steps=4")
    assert "version 3 by broadcast" in run.log("worker-0")
    assert max(run.column("logprob_gap/max")) < TOLERANCES["bf16-mixed"]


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
    gpu.environment |= {"STAND_IN_BYTES": "700000", "COHORT_GPU_SELF_TEST": "0"}
    assert "learner.micro_batch_tokens" in gpu.train(status=1).stderr
    stdout, _ = finish(gpu.start("check", gpu.config, "learner.ranks=2"))
    assert "GPU memory of each rank (2): about " in stdout  # estimate_test.cc has the figures
    assert "over the 0.00 GiB of this machine's GPU. To fit, set model.lora.rank" in stdout
    assert "train would refuse: This machine has 1 visible GPU" in stdout


def test_a_gpu_takes_larger_micro_batches_and_a_resume_keeps_them(gpu):
    def tokens_after(*options, output="out"):
        config = (gpu.train(*options, output=output).folder / "config.yaml").read_text()
        return yaml.safe_load(config)["learner"]["micro_batch_tokens"]

    gpu.environment["STAND_IN_BYTES"] = str(8 << 30)
    assert tokens_after("steps=1") == 16384
    assert tokens_after("steps=2", "learner.micro_batch_tokens=40") == 40
    assert tokens_after("steps=3") == 40
    assert tokens_after("steps=1", "device=cpu", output="cpu") == 2048


def test_experts_decode_in_a_graph_through_the_grouped_matmul(gpu):
    """In fp16, as the families are tested, every expert computes every token instead."""
    folder = make_family(gpu.folder / "model", "qwen3_5_moe", takes_all_experts=True)
    run, model = gpu.train("model.path=model", "steps=1"), load_model(folder)
    for sample in run.samples:
        expected = token_logprobs(model, sample).tolist()
        assert sample["logprobs"] == pytest.approx(expected, abs=TOLERANCES["bf16-mixed"])


FAULTS = [
    ("GluBackward", "the op glu"),
    ("DeltaNetStep", "the op cached_delta_net"),
    ("replay", "the replay of a CUDA graph"),
    ("flash_backward", "the op attention"),
    ("JoinPrefix", "the op cached_attention"),
    ("RmsNorm", "the op rms_norm"),
    ("ChooseExperts", "the op choose_experts"),
    ("SortByExpert", "the op route"),
    ("SumRowsBackward", "the op sum_rows"),
    ("LogitsBackward", "the op logprobs"),
    ("LogSoftmax", "the op distribution"),
]


@pytest.mark.parametrize(("fault", "culprit"), sample_of(FAULTS, 0, always=FAULTS[:3]))
def test_the_self_test_names_a_planted_fault(gpu, fault, culprit):
    make_family(gpu.folder / "model", "qwen3_5_moe")
    gpu.environment["STAND_IN_FAULT"] = fault
    run = gpu.train("model.path=model", status=1)
    assert f"failed its self-test: {culprit} " in run.stderr
    assert "Set kernels: reference" in run.stderr
    assert not run.metrics


def test_the_self_tests_remedy_works_and_it_can_be_skipped(gpu):
    gpu.environment["STAND_IN_FAULT"] = "flash_backward"
    gpu.train("steps=1", "kernels=reference", output="reference")
    gpu.environment["COHORT_GPU_SELF_TEST"] = "0"
    assert "self-test" not in gpu.train("steps=1").log("rank-0")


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


def test_suppressed_tokens_are_never_sampled(gpu):
    model = make_model(gpu.folder / "m")
    edit_json(model / "generation_config.json", suppress_tokens=[*range(10, len(TOKENS))])
    run = gpu.train("model.path=m", "steps=1", "rollout.top_p=0.9")
    assert max(id for sample in run.samples for id in sample["completion_ids"]) < 10
