"""Shows that a run pays for the tokens that it has, not for their limit or for a prompt twice."""

import statistics
import tempfile
from pathlib import Path

import workload
from measure import read_lines, read_rank_log, run_cohort

WORDS = 49_152
ROUNDS = 8


def compare_limits(rows: Path, *settings: str) -> None:
    workload.write_rows(rows, workload.PROMPTS_PER_STEP, None)
    results: dict[int, list[tuple[float, float]]] = {400: [], 16_000: []}
    completions = set()
    for turn in range(ROUNDS):  # each goes first in turn, since the machine's speed drifts
        for limit, measured in sorted(results.items(), reverse=turn % 2 == 1):
            result = run_cohort(rows, 3, *settings, f"rollout.max_completion_length={limit}")
            seconds = read_rank_log(rows.parent / "cohort")[1]
            measured.append((1024 * result.memory, seconds["prefill"] + seconds["decode"]))
            samples = read_lines(rows.parent / "cohort/samples.jsonl")
            completions.add(str([sample["completion_ids"] for sample in samples]))
    print("| Limit | Peak MiB | Seconds of sampling | By round |\n|---|---|---|---|")
    for limit, measured in results.items():
        memory, sampling = map(statistics.median, zip(*measured, strict=True))
        rounds = ", ".join(f"{seconds:.2f}" for _, seconds in measured)
        print(f"| {limit} | {memory:.0f} | {sampling:.2f} | {rounds} |")
    print(f"\nThe completions are {'the same' if len(completions) == 1 else 'NOT the same'}.\n")


def compare_prompts(rows: Path, *settings: str) -> None:
    print("| Prompt tokens | Seconds of learning |\n|---|---|")
    for tokens in (1500, 3000, 6000):
        workload.write_rows_of_lengths(rows, [tokens])
        run_cohort(rows, 3, *settings, "rollout.prompts_per_step=1")
        seconds = read_rank_log(rows.parent / "cohort")[1]
        print(f"| {tokens} | {(seconds['forward'] + seconds['backward']) / 3:.2f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = workload.write_random_model(
            Path(scratch, "model"),
            WORDS,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=8,
            num_attention_heads=2,
            num_key_value_heads=2,
            eos_token_id=list(range(0, WORDS, 40)),  # so completions have about 40 tokens
        )
        settings = f"model.path={model}", "log={samples: all, to: []}"
        compare_limits(Path(scratch, "rows.jsonl"), *settings)
        compare_prompts(Path(scratch, "rows.jsonl"), *settings)


if __name__ == "__main__":
    main()
