"""Times cohort's steps on the workloads, and other trainers' on the same."""

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import kernel_list
import peers
import task
from machine import BUNDLE, Machine, read_lines
from runner import STAGES
from workloads import Workload

MAX_GAP = 0.5  # between the log-probs of sampler and learner
SHORTEST_WORKLOAD_S = 55  # none begins with less time left
SPARE_S = 20  # of a stage's deadline, for its imports and its last words
Figures = dict[str, float]  # the medians of peers.Step's fields


def write_model(machine: Machine, workload: Workload) -> Path:
    """It replaces the model of another shape, since some take 15 GB."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    folder = machine.scratch / "model"
    shape = folder / "shape.json"
    if not shape.exists() or json.loads(shape.read_text()) != workload.shape:
        shutil.rmtree(folder, ignore_errors=True)
        with torch.device("cpu" if machine.is_rehearsal else "cuda"):
            model = AutoModelForCausalLM.from_config(workload.model_config(), dtype=torch.bfloat16)
        task.write(folder, model, workload.batch.prompt_tokens)
        shape.write_text(json.dumps(workload.shape))
        del model
        torch.cuda.empty_cache()
    task.write_rows(folder, workload.batch.prompt_tokens)
    GenerationConfig(eos_token_id=workload.stop_ids()).save_pretrained(folder)
    return folder


def each_workload(
    machine: Machine, stage: str, measure: Callable[[str, Path, float], None]
) -> None:
    """Measures as many as the stage has time for. One that fails does not stop the others.

    `measure` takes a workload's name, its model, and the time.monotonic() by which it must end.
    """
    if machine.is_rehearsal:
        print("A tiny model on the CPU: these figures mean nothing.\n")
    deadline = time.monotonic() + STAGES[stage][1] - SPARE_S
    names, failures = os.environ["GPU_CHECK_WORKLOADS"].split(), []
    while names and time.monotonic() < deadline - SHORTEST_WORKLOAD_S:
        name = names[0]
        print(f"### {name}\n")
        try:
            measure(name, write_model(machine, Workload.named(name)), deadline)
        except subprocess.TimeoutExpired:
            print("The stage's time ran out.\n")
            break
        except RuntimeError as error:
            print("FAILED\n")
            failures.append(str(error))
        names.pop(0)
    if names:
        print(f"For the rest, run with `--only {stage} --workloads {' '.join(names)}`.")
    if failures:
        sys.exit("\n".join(failures))


def report(trainer: str, steps: list[peers.Step]) -> Figures:
    """Prints and returns the medians of all steps but the first, which warms up."""
    figures = {name: statistics.median(step[name] for step in steps[1:]) for name in steps[0]}
    text = f"{trainer} samples {figures['tokens'] / figures['sampling_s']:.0f} tokens/s"
    if "step_s" in figures:
        text += f", and a whole step makes {figures['tokens'] / figures['step_s']:.0f}"
        text += f", with {figures['sampling_s']:.2f} s of sampling in {figures['step_s']:.2f}"
    print(f"{text}.\n")
    return figures


def figures_file(machine: Machine, name: str) -> Path:
    return machine.run_folder(name).with_suffix(".json")


def time_cohort(machine: Machine) -> None:
    def measure(name: str, model: Path, _deadline: float) -> None:
        workload, trace = Workload.named(name), machine.scratch / "trace"
        trace.unlink(missing_ok=True)
        tracer = {"CUDA_INJECTION64_PATH": str(BUNDLE / "lib/libcohort_trace.so")}
        tracer["KERNEL_TRACE"] = str(trace)
        settings = workload.settings() | {"steps": 1_000_000, "log": {"to": [], "samples": 1}}
        with machine.train(machine.run_folder(name), model, settings, **tracer) as run:
            run.wait_until(lambda: len(run.metrics()) >= peers.STEPS, "take its timed steps")
            trace.touch()  # tracing slows the steps from here on
            run.wait_until(lambda: len(run.metrics()) > peers.STEPS, "take its traced step")
            time.sleep(0.5)  # for the last records. It is killed then, which spares a checkpoint
        prompt = read_lines(run.folder / "samples.jsonl")[0]["prompt_ids"]
        run.require(len(prompt) == workload.batch.prompt_tokens, "has other prompts than its peers")
        lines = run.metrics()[: peers.STEPS]
        completions = workload.batch.prompts * workload.batch.generations
        steps = [
            {
                "tokens": completions * line["completions/mean_length"],
                "sampling_s": line["time/rollout"],
                "step_s": line["step_time"],
            }
            for line in lines
        ]
        figures_file(machine, name).write_text(json.dumps(report("cohort", steps)))
        gap = max(line["logprob_gap/max"] for line in lines)
        print(f"`logprob_gap/max` is {gap:.1e}.\n")
        print(kernel_list.describe_step(trace.read_text()), end="\n\n")
        run.require(gap < MAX_GAP, f"has a gap that rounding does not explain, of over {MAX_GAP}")

    each_workload(machine, "speed", measure)


def time_peers(machine: Machine) -> None:
    def measure(name: str, model: Path, deadline: float) -> None:
        failed = []
        for peer in installed or ["transformers"]:
            if not peers.can_run(peer, Workload.named(name)):
                print(f"{peer} needs PEFT or TRL for LoRA, so it is left out.\n")
                continue
            result = machine.scratch / "steps.json"
            command = [sys.executable, "-B", peers.__file__, peer, name, str(model), str(result)]
            if subprocess.call(command, stdout=sys.stderr, timeout=deadline - time.monotonic()):
                failed.append(peer)
                continue
            theirs = report(peer, json.loads(result.read_text()))
            if figures_file(machine, name).exists():
                ours = json.loads(figures_file(machine, name).read_text())
                time_s = "step_s" if "step_s" in theirs else "sampling_s"
                ratio = ours["tokens"] / ours[time_s] / (theirs["tokens"] / theirs[time_s])
                print(f"cohort is {ratio:.2f} times as fast.\n")
        if failed:
            raise RuntimeError(f"{' and '.join(failed)} failed on {name}.")

    installed = [peer for peer in ("vllm", "trl") if importlib.util.find_spec(peer)]
    each_workload(machine, "baseline", measure)
