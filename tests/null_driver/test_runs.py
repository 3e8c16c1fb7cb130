"""Whole runs through LibTorch's real CUDA code. A feature that reaches a GPU adds a case here."""

import pytest
import torch

from families import FAMILIES
from null_runs import of_kind, take_events
from runs import BUILD, HYBRID, WHOLE_OBJECTIVE, finish
from tiny_models import make_family
from tool_models import make_chat_model
from vision_models import make_vision_model

pytestmark = pytest.mark.cuda_build

CARDS = [80, 89, 90]
FP16 = "precision.mode=fp16-mixed"
FROZEN = "model.frozen=['*.layers.0.*', '*.q_proj.*']"
LORA = "model.lora.rank=4"
ON_EXPERTS = "model.lora={rank: 8, targets: [q_proj, experts.gate_up_proj, experts.down_proj]}"
HELD_PROMPTS = "learner={micro_batch_tokens: 16, activation_checkpointing: true}"
# qwen3_5_moe has attention, a recurrence and experts. Gemma 4 has windows, shared keys, and in its
# second form heads that flash attention does not take.
CASES = {
    "bf16 and LoRA": ("qwen3_5_moe", LORA, "grpo.beta=0.1", "rollout={top_k: 9, top_p: 0.9}"),
    "fp16": ("qwen3_5_moe", FP16, HELD_PROMPTS),
    "fp32": ("qwen3_5_moe", "precision.mode=fp32", "grpo.generation_batches=3"),
    "bf16-pure": ("gemma4 with values from keys", "precision.mode=bf16-pure", FROZEN),
    "fp8": ("gemma4", "precision.mode=fp8-mixed", "grpo.entropy_coef=0.01"),
    "a warm-up and the rest of the objective": ("qwen3_5_moe", *WHOLE_OBJECTIVE),
    "four bits and experts' adapters": ("gpt_oss", "model.quantization=nf4", ON_EXPERTS),
    "reference": ("qwen3_5_moe", "kernels=reference"),
}
ENVIRONMENT = """
class Chat:
    def reset(self, **row):
        return None

    def respond(self, messages):
        return "go on" if len(messages) < 5 else None
"""


def assert_trained(run, events):
    assert "GPU 0, Null GPU" in run.log("rank-0")
    assert "passed the self-test" in run.log("rank-0")
    assert "trained on 0 tokens" not in run.log("rank-0")
    assert len(of_kind(events, "replay")) > 10


@pytest.mark.parametrize(
    ("case", "card"), [(c, card) for c in CASES for card in CARDS if (c, card) != ("fp8", 80)]
)
def test_each_mode_and_kind_of_layer_trains(gpu, case, card):
    family, *options = CASES[case]
    make_family(gpu.folder / "model", family)
    gpu.environment["NULL_DRIVER_SM"] = str(card)
    run = gpu.train("model.path=model", *options)
    assert run.checkpoints[-1] == 2
    lacks_graphs = (case, card) == ("fp8", 89) and torch.__version__ < "2.12"
    if case != "reference" and not lacks_graphs:
        assert_trained(run, take_events(gpu))


PICTURES = """
import os
from PIL import Image

del os.environ["LD_PRELOAD"]  # the tower's process needs real numbers, so it takes the CPU

def rows():
    return [{"prompt": "say", "image": Image.new("RGB", (8 + 4 * n, 8))} for n in range(4)]
"""


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_images_train(gpu, name):
    make_vision_model(gpu.folder / "model", name)
    gpu.write("pictures.py", PICTURES)
    assert_trained(gpu.train("model.path=model", "data.train=pictures.py:rows"), take_events(gpu))


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains(gpu, family):
    make_family(gpu.folder / "model", family)
    assert_trained(gpu.train("model.path=model"), take_events(gpu))


@pytest.mark.parametrize("card", CARDS)
def test_episodes_with_a_teacher_and_an_offloaded_optimizer_resume(gpu, card):
    for name in ("model", "teacher"):
        make_chat_model(gpu.folder / name)
    gpu.write("chat.py", ENVIRONMENT)
    gpu.environment["NULL_DRIVER_SM"] = str(card)
    options = ["model.path=model", "teacher.path=teacher", "learner.offload_optimizer=true"]
    options += ["data.chat=true", "data.eval=rows.jsonl", "rollout.environment=chat.py:Chat"]
    options += ["rollout={max_completion_length: 200, stop: ['$']}"]  # which is the id 3
    gpu.train(*options, "steps=1")
    run = gpu.train(*options, "steps=2")
    assert "after step 1" in run.stderr
    assert run.metrics[-1]["turns/mean"] == 3
    assert_trained(run, take_events(gpu))


def test_a_mesh_trains_over_nccl(gpu):
    gpu.environment["NULL_DRIVER_GPUS"] = "4"
    run = gpu.train(HYBRID)
    assert "GPU 3, Null GPU" in run.log("rank-3")
    assert_trained(run, take_events(gpu))


def test_the_driver_catches_faults(gpu):
    finish(gpu.start(program=BUILD / "cohort_null_driver_tests"))


def test_libtorch_accepts_every_call_of_the_op_tests(gpu):
    """Their numbers are all wrong here, so only an exception or a crash counts."""
    tests = "--gtest_filter=Gpu/OpsTest.*:GpuSampling.*:GpuReplays.*"
    output, _ = finish(gpu.start(tests, program=BUILD / "cohort_gpu_tests"), status=1)
    assert "Global test environment tear-down" in output
    assert "C++ exception" not in output
