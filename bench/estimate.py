"""Compares the memory that `cohort check` estimates with the peak of the run itself."""

import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import workload
from measure import cohort_command, output_of, run_cohort


def cases(rows: Path) -> Iterator[tuple[str, int, list[str]]]:
    """Writes each case's rows, and yields its name, its steps and its overrides."""
    workload.write_questions(rows, workload.LONG_TAIL_QUESTIONS)
    yield "tail", 1, [f"rollout.max_completion_length={workload.LONG_TAIL_COMPLETION_LENGTH}"]

    workload.write_rows_of_lengths(rows, [workload.HUGE_PROMPT_TOKENS])
    length = workload.HUGE_PROMPT_COMPLETION_LENGTH
    yield "4k", 1, [f"rollout={{prompts_per_step: 1, max_completion_length: {length}}}"]

    workload.write_rows_of_lengths(rows, [50, 200, 100, 2500, 60, 800, 50, 300])
    short = "rollout.max_completion_length=32"
    yield "mixed", 2, [short]
    yield "checkpointing", 1, [short, "learner.activation_checkpointing=true", "model.lora.rank=16"]

    workload.write_rows(rows, 32, None)
    model = workload.write_random_model(
        rows.parent / "model",
        words=260_000,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    large = [f"model.path={model}", "rollout={prompts_per_step: 32, max_completion_length: 8}"]
    yield "vocabulary", 2, large
    yield "workers", 2, [*large, "learner.ranks=2", "rollout.workers=2"]

    for shape in workload.CUT_SHAPES:
        model = workload.write_cut_model(rows.parent / shape, shape)
        one = "rollout={prompts_per_step: 1, num_generations: 2, max_completion_length: 8}"
        for length in (2, 4, 8):
            workload.write_rows_of_lengths(rows, [1024 * length])
            yield f"{shape}-{length}k", 1, [f"model.path={model}", one]


def main() -> None:
    """Arguments pick cases by name."""
    print("| Case | Process | Estimate, GiB | Peak, GiB | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.jsonl")
        for name, steps, overrides in cases(rows):
            if name not in (sys.argv[1:] or [name]):
                continue
            program, _, *arguments = cohort_command(rows, steps, *overrides)
            text = output_of(program, "check", *arguments)
            result = run_cohort(rows, steps, *overrides)
            for what, estimate in re.findall(r"(each \w+|in all)[ (\d)]*: about ([\d.]+)", text):
                flag = f"--name {what.split()[1]}-"
                own = [peak for command, peak in result.peaks.items() if flag in command]
                peak = max(own, default=result.memory)
                print(
                    f"| {name} | {what} | {estimate} | {peak:.2f} | {float(estimate) / peak:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
