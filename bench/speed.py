"""cohort beside a tuned TRL, llama.cpp and the matmul limit, in turn."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import limit
import llama
import workload
from measure import (
    COHORT,
    HERE,
    SHARED_VARIABLES,
    TUNED_MALLOC,
    Result,
    line,
    measure,
    output_of,
    read_lines,
    read_rank_log,
    run_cohort,
)

PHASES = ["prefill", "decode", "forward", "backward", "optimizer"]
LORA = "model.lora.rank=16"
PARTS = [
    "gsm8k",
    "llama",
    "long",
    "tail",
    "4k",
    "tenfold",
    "sets",
    "lora",
    "nf4",
    "qwen",
    *workload.CUT_SHAPES,
]


class Benchmark:
    def __init__(self, folder: Path, questions: Path | None, steps: int) -> None:
        self.folder, self.steps = folder, steps
        self.short, self.long = folder / "short.jsonl", folder / "long.jsonl"
        workload.write_rows(self.short, max(steps, 10) * workload.PROMPTS_PER_STEP, questions)
        workload.write_long_rows(self.long, steps * workload.PROMPTS_PER_STEP)
        self.model = workload.model_folder()
        os.environ |= SHARED_VARIABLES
        self.splits = [line("Seconds of a step", *PHASES, "the rest"), "|---" * 7 + "|"]
        self.notes: list[str] = []
        self.speed = 0.0  # cohort's on the last workload
        self.decode_speed = 0.0  # cohort's on the first workload

    def cohort(self, name: str, rows: Path, steps: int, *overrides: str, **variables: str) -> str:
        rate_before = limit.best_rate()
        result = run_cohort(rows, steps, "log={samples: all, to: []}", *overrides, **variables)
        rate = max(rate_before, limit.best_rate())  # a shared machine's speed drifts
        run = self.folder / "cohort"
        first_token, seconds = read_rank_log(run)
        samples = read_lines(run / "samples.jsonl")
        lengths = [len(sample["completion_ids"]) for sample in samples]
        tokens = sum(lengths)
        has_adapter = not (run / "model/config.json").exists()
        model = self.model if has_adapter else run / "model"
        settings = json.loads((model / "config.json").read_text())
        most = tokens * rate / limit.flops(settings, samples, trains_all=not has_adapter)
        total = sum(step["step_time"] for step in result.metrics)
        parts = [*(seconds[phase] for phase in PHASES), total - sum(seconds.values())]
        self.splits.append(line(name, *(f"{part / steps:.2f}" for part in parts)))
        self.decode_speed = self.decode_speed or (tokens - len(samples)) / seconds["decode"]
        gap = max(step["logprob_gap/max"] for step in result.metrics)
        self.notes.append(
            f"{name}: {rate / 1e9:.0f} GFLOP/s at best; log-prob gap {gap}; completions of "
            f"{statistics.median(lengths):.0f} tokens at the median, and up to {max(lengths)}."
        )
        self.speed = result.speed
        share = f"{result.speed / most:.0%} of {most:.1f}"
        return self.row(f"{name}, cohort", result, first_token, share)

    def trl(
        self,
        name: str,
        rows: Path,
        steps: int,
        length: int,
        micro_batch: int,
        prompts: int = workload.PROMPTS_PER_STEP,
        model: Path | str = workload.MODEL,
        lora_rank: int = 0,
        quantization: str = "none",
    ) -> Iterator[str]:
        variables = TUNED_MALLOC | (self.with_bitsandbytes() if quantization == "nf4" else {})
        for precision in limit.precisions():
            output = self.folder / f"trl-{name}-{precision}"
            arguments = map(
                str,
                (
                    rows,
                    output,
                    min(steps, 2),
                    precision,
                    length,
                    micro_batch,
                    prompts,
                    model,
                    lora_rank,
                ),
            )
            command = [
                sys.executable,
                str(HERE / "trl_trainer.py"),
                *arguments,
                quantization,
                "trl",
            ]
            result = measure(command, output, **variables)
            first_token = result.metrics[0]["first_token"]
            # Its steps take minutes, so it takes two, and the faster one counts.
            result.metrics = [max(result.metrics, key=lambda step: step["tokens_per_second"])]
            yield self.row(f"{name}, TRL in {precision}", result, first_token, "")

    def script(self) -> str:
        """TRL's script, with cohort's import."""
        output = self.folder / "script"
        sizes = [workload.MAX_COMPLETION_LENGTH, 8, workload.PROMPTS_PER_STEP]
        arguments = [
            self.short,
            output,
            self.steps,
            "bf16",
            *sizes,
            workload.MODEL,
            0,
            "none",
            "cohort",
        ]
        command = [sys.executable, str(HERE / "trl_trainer.py"), *map(str, arguments)]
        result = measure(
            command, output, PYTHONPATH=str(HERE.parent / "python"), COHORT_PROGRAM=str(COHORT)
        )
        return self.row("GSM8K, cohort from TRL's script", result, result.began, "")

    def beside_other_work(self) -> str:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return self.cohort("Beside a busy process", self.short, 1)
            finally:
                busy.kill()

    def with_bitsandbytes(self) -> dict[str, str]:
        """It is installed beside packages that would replace TRL's own."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for each in Path(sys.prefix, "apart").glob("bitsandbytes*"):
            (folder / each.name).symlink_to(each)
        return {"PYTHONPATH": str(folder)}

    def row(self, name: str, result: Result, first_token: float, share: str) -> str:
        by_step = ", ".join(f"{speed:.1f}" for speed in result.speeds)
        start = first_token - result.began
        return line(
            name,
            f"{result.speed:.1f}",
            f"{self.speed / result.speed:.2f}",
            by_step,
            share,
            f"{result.memory:.2f}",
            f"{start:.1f}",
        )

    def rows(self, parts: list[str]) -> Iterator[str]:
        if "llama" in parts:
            variant, speed = llama.best_decoding(self.model, self.folder)
            yield line(f"Decoding alone, llama.cpp ({variant})", f"{speed:.1f}", *[""] * 5)
        if "tenfold" in parts:
            more = f"rollout.prompts_per_step={10 * workload.PROMPTS_PER_STEP}"
            yield self.cohort("Ten times the prompts", self.short, 1, more)
        if "gsm8k" in parts:
            yield self.cohort("GSM8K", self.short, self.steps)
            yield from self.trl("GSM8K", self.short, self.steps, workload.MAX_COMPLETION_LENGTH, 8)
            yield self.script()
            yield self.beside_other_work()
        if "gsm8k" in parts or "tenfold" in parts:
            yield line("Decoding alone, cohort", f"{self.decode_speed:.1f}", *[""] * 5)
        if "long" in parts:
            length = workload.LONG_PROMPT_COMPLETION_LENGTH
            shorter = f"rollout.max_completion_length={length}"
            yield self.cohort("Long prompts", self.long, self.steps, shorter)
            yield from self.trl("Long prompts", self.long, self.steps, length, 4)
        if "tail" in parts:
            workload.write_questions(
                rows := self.folder / "tail.jsonl", workload.LONG_TAIL_QUESTIONS
            )
            length = workload.LONG_TAIL_COMPLETION_LENGTH
            yield self.cohort("Long tail", rows, 1, f"rollout.max_completion_length={length}")
            yield from self.trl("Long tail", rows, 1, length, 4)
        if "4k" in parts:
            rows, length = self.folder / "4k.jsonl", workload.HUGE_PROMPT_COMPLETION_LENGTH
            workload.write_rows_of_lengths(rows, [workload.HUGE_PROMPT_TOKENS])
            one = f"rollout={{prompts_per_step: 1, max_completion_length: {length}}}"
            yield self.cohort("A 4k prompt", rows, 1, one)
            yield from self.trl("A 4k prompt", rows, 1, length, 1, prompts=1)
        if "lora" in parts:
            name, length = "LoRA of rank 16", workload.MAX_COMPLETION_LENGTH
            yield self.cohort(name, self.short, self.steps, LORA)
            yield from self.trl(name, self.short, self.steps, length, 8, lora_rank=16)
        if "nf4" in parts:
            name, length = "LoRA over NF4", workload.MAX_COMPLETION_LENGTH
            yield self.cohort("LoRA over bf16", self.short, self.steps, LORA)
            yield self.cohort(name, self.short, self.steps, LORA, "model.quantization=nf4")
            yield from self.trl(name, self.short, 1, length, 8, lora_rank=16, quantization="nf4")
        if "sets" in parts:
            [listed] = re.findall("Instruction sets: (.*)", output_of(COHORT, "--version"))
            for lesser in (name for name in listed.split(", ")[1:] if name in ("AVX3", "AVX2")):
                for name, overrides in {lesser: [], f"{lesser} with LoRA": [LORA]}.items():
                    forced = {"COHORT_INSTRUCTION_SET": lesser}
                    yield self.cohort(name, self.short, self.steps, *overrides, **forced)
        if "qwen" in parts:
            model = workload.write_qwen(self.folder / "qwen")
            yield self.cohort("Qwen2.5-0.5B's shape", self.short, 1, f"model.path={model}")
        for shape in (shape for shape in workload.CUT_SHAPES if shape in parts):
            model = workload.write_cut_model(self.folder / shape, shape)
            length, prompts = workload.CUT_COMPLETION_LENGTH, workload.CUT_PROMPTS_PER_STEP
            sizes = f"rollout={{prompts_per_step: {prompts}, max_completion_length: {length}}}"
            yield self.cohort(shape, self.short, self.steps, f"model.path={model}", sizes)
            yield from self.trl(shape, self.short, self.steps, length, 4, prompts, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, help='JSONL with a "question" column, as GSM8K')
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 101), metavar="N")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if "llama" in arguments.only:
        llama.install()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(Path(scratch), arguments.questions, arguments.steps)
        header = [
            "Tokens per second",
            "cohort's lead",
            "By step",
            "Of the limit",
            "Peak GiB",
            "First token, s",
        ]
        print(limit.cpu_name(), "", line("", *header), "|---" * 7 + "|", sep="\n", flush=True)
        try:
            for row in benchmark.rows(arguments.only):
                print(row, flush=True)
        finally:
            print("", *benchmark.splits, "", *benchmark.notes, sep="\n")


if __name__ == "__main__":
    main()
