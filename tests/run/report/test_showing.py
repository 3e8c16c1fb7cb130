"""What the terminal and report.html show of a run."""

import json
import os
import pty
import re
import termios

import pytest

from cohort.comparing import samples
from cohort.comparing.panels import PANELS
from cohort.comparing.readers import read_cohort
from made_up_runs import write_run
from runs import GATED_REWARD, REWARDS, finish, read_so_far, wait_until

TWO = "rewards=[{function: rewards.py:constant, name: format}, {function: rewards.py:spread}]"
HELD_OUT = "data.eval=rows.jsonl", "eval={max_rows: 4, pass_threshold: 0.3}"


def test_each_reward_is_shown_and_pass_at_k_names_its_own(project):
    run = project.train(TWO, *HELD_OUT)
    last = run.metrics[-1]
    assert last["eval/pass@1"] == last["eval/rewards/format/pass@1"] == 1
    passes = last["eval/rewards/spread/pass@1"]
    final = [json.loads(line) for line in (run.folder / "eval_samples.jsonl").open()][-4:]
    assert passes == sum(sample["rewards"]["spread"] >= 0.3 for sample in final) / 4
    assert [sample["columns"] for sample in final] == [{"answer": 2 * n} for n in range(4)]
    assert f"  pass@1  format 1.000  spread {passes:.3f}\n" in run.stderr
    line = "step 2/2  reward {reward:.3f}  format 0.350  spread {rewards/spread/mean:.3f}  length "
    assert line.format_map(last) in run.stderr
    assert f"cut off {last['completions/clipped_ratio']:.0%}" in run.stderr
    assert re.search(r"\| step 1, format 0.35, spread [\d.]+: ", run.stderr)
    closing = r"held-out prompt:\n  \| prompt: .*\n  \| answer: .*\n  \| step 0, .*\n  \| step 2, "
    assert re.search(closing, run.stdout)
    chosen = project.train(TWO, *HELD_OUT, "eval.pass_reward=spread", output="chosen")
    assert f"  pass@1  spread {passes:.3f}\n" in chosen.stderr


@pytest.mark.processes
def test_a_terminal_of_80_columns_has_no_step_line_that_is_longer(project):
    rewards = [{"function": "rewards.py:spread", "name": f"a_long_name_{n}"} for n in range(4)]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    finish(project.start_training(f"rewards={json.dumps(rewards)}", stderr=theirs))
    os.close(theirs)
    lines = [line.rpartition("\x1b[K")[2] for line in os.read(ours, 1 << 16).decode().split("\r\n")]
    os.close(ours)
    first = next(index for index, line in enumerate(lines) if line.startswith("step 1/2"))
    assert "a_long_name_3" in lines[first + 1] and max(map(len, lines[first : first + 2])) < 80


def test_what_rewards_print_goes_to_their_log_and_only_its_start_is_shown(project):
    chatty = """
import os
print("loading")
def spread(completions):
    os.system("echo from a program >&2")
    print(*(f"line {n} \\x1b[2J" for n in range(2000)), sep="\\n")
    return list(map(len, completions))
"""
    project.write("rewards.py", chatty)
    run = project.train()
    assert run.stderr.count("\\x1b[2J") == 9 and run.stderr.count("logs/rewards.log") == 1
    log = run.log("rewards")
    assert log.startswith("loading\n") and "\x1b" not in log + run.stderr
    assert log.count("line 1999 ") == log.count("from a program") == 6


def test_the_wait_for_rewards_counts_overlapping_calls_once(project):
    slow = (
        "import asyncio\nasync def spread(completions):\n await asyncio.sleep(0.2)\n return [0] * 4"
    )
    project.write("rewards.py", slow)
    [line] = project.train("steps=1").metrics
    assert 0 < line["time/reward_wait"] < line["time/reward"]
    parts = ("time/reward_wait", "time/rollout", "time/learn", "time/sync")
    assert sum(line[part] for part in parts) <= line["step_time"]


def test_check_scores_the_users_completions_on_the_first_row(project):
    scorer = (
        "def exact(completions, answer): return [c == str(a) for c, a in zip(completions, answer)]"
    )
    project.write("rewards.py", scorer)
    texts = [word for text in ("0", "1", "é=2", "3", "4") for word in ("--completion", text)]
    stdout = project.run("check", "run.yaml", *texts, "rewards.0.function=rewards.py:exact")[0]
    assert "Prompt of row 0" in stdout and "The row has answer: 0" in stdout
    assert 'Reward exact: 1 for "0", 0 for "1", 0 for "é=2", 0 for "3", 0 for "4"\n' in stdout


@pytest.mark.processes
def test_the_report_is_there_during_the_run_and_folds_what_says_nothing(project):
    project.environment["REPORT"] = "1"
    project.write("rewards.py", REWARDS + GATED_REWARD)
    report = project.folder / "out/report.html"
    process = project.start_training(TWO, *HELD_OUT)
    wait_until(lambda: "The run was going at" in read_so_far(report))
    project.write("gate", "")
    finish(process)
    page = report.read_text()
    assert "Step 2 of 2." in page and "The run was going at" not in page
    titles = re.findall("<section><h3>(.*)</h3>", page)
    assert titles[:4] == ["format", "spread", "Weighted sum", "Held-out pass@1 by format"]
    assert "Log-prob gap" in re.search("Folded away: (.*)", page)[1]
    assert "<th>After step 0</th><th>After step 2</th>" in page and "answer:</span> 6" in page


def test_steps_are_found_in_a_large_file_of_samples(tmp_path):
    folder = write_run(tmp_path / "run", [0.0] * 3000)
    lines = (
        {
            "step": step,
            "group": 2 * step + group,
            "completion": f"{step} {group} {member} " * (step % 40 + 1),
        }
        for step in range(1, 3001)
        for group in range(2)
        for member in range(3)
    )
    (folder / "samples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    examples = samples.examples_of(read_cohort(folder, PANELS), 200)
    assert len(examples) == 204 and (examples[0].step, examples[-1].step) == (1, 3000)
    for example in examples:
        starts = [completion.text.split()[:3] for completion in example.completions]
        assert starts == [[str(example.step), "0", member] for member in "012"]
