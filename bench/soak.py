"""Shows each process's memory over 1,000 steps of a tiny model, with workers on each transport."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import workload
from measure import TIMEOUT_S, cohort_command, role_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MARKS = [100, 400, 700, 1000]


def make_tiny_model(folder: Path) -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(workload.MODEL, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(workload.MODEL).save_pretrained(folder)


def watch(command: list[str | Path]) -> dict[str, list[float]]:
    """Returns each process's resident MiB at the marks."""
    memory: dict[str, list[float]] = {}
    deadline = time.monotonic() + TIMEOUT_S
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        supervisor = psutil.Process(run.pid)
        for line in run.stderr or ():
            if any(line.startswith(f"step {mark}/") for mark in MARKS):
                for process in [supervisor, *supervisor.children()]:
                    memory.setdefault(role_of(process), []).append(
                        process.memory_info().rss / 2**20
                    )
            if line.startswith(f"step {MARKS[-1]}/") or time.monotonic() > deadline:
                run.terminate()
    if len(memory.get("supervisor", [])) != len(MARKS):
        sys.exit(f"The run ended early, with status {run.returncode}.")
    return memory


def main() -> None:
    print("| Transport | Process | MiB after step", " | ".join(map(str, MARKS)), "|")
    print("|---" * (2 + len(MARKS)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.jsonl"
        workload.write_rows(rows, 200, None)
        make_tiny_model(Path(scratch) / "tiny")
        for sync, staleness in [("collective", 1), ("zmq", 4)]:
            settings = [
                f"model.path={scratch}/tiny",
                "rollout={prompts_per_step: 2, num_generations: 4, max_completion_length: 4}",
                f"rollout={{workers: 2, sync: {sync}, max_staleness: {staleness}}}",
            ]
            for role, sizes in watch(cohort_command(rows, 2 * MARKS[-1], *settings)).items():
                print(f"| `{sync}` | {role} |", " | ".join(f"{size:.0f}" for size in sizes), "|")


if __name__ == "__main__":
    main()
