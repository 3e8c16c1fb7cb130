"""Times `cohort compare` on a hundred made-up runs of 10,000 steps."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import orjson
from measure import COHORT

GROUPS, SEEDS, STEPS = 20, 5, 10_000
# As many fields as a real line has.
NAMES = (
    """reward reward_std entropy kl loss grad_norm completions/mean_length logprob_gap/mean
lost_updates step_time num_tokens""".split()
    + [f"another/metric_{n}" for n in range(22)]
)


def write_run(folder: Path, group: int, seed: int) -> None:
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps({"seed": seed, "grpo": {"beta": group}}))
    rise = np.linspace(0, 1 + group / 100, STEPS)[:, None]
    rows = np.random.default_rng([group, seed]).random((STEPS, len(NAMES))) + rise
    lines = (
        {"step": n} | dict(zip(NAMES, row, strict=True)) for n, row in enumerate(rows.tolist(), 1)
    )
    (folder / "metrics.jsonl").write_bytes(b"".join(orjson.dumps(line) + b"\n" for line in lines))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = Path(scratch)
        for index in range(GROUPS * SEEDS):
            write_run(runs / str(index), *divmod(index, SEEDS))
        size = sum(file.stat().st_size for file in runs.rglob("*.jsonl"))
        began = time.monotonic()
        command: list[str | Path] = [COHORT, "compare", runs, "--html", runs / "page.html"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=600)
        seconds, page = time.monotonic() - began, (runs / "page.html").stat().st_size
    print(f"{size / 1e6:.0f} MB of metrics in {seconds:.1f} s, to a page of {page / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
