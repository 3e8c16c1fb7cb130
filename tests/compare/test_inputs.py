"""Finding, reading and grouping runs, whole or damaged."""

import json
import math

import pytest
from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerState

from cohort.comparing.__main__ import load_groups
from cohort.comparing.comparison import Options, compare
from cohort.comparing.run import SECONDS, TOKENS
from cohort.errors import InputError
from made_up_runs import rising, write_group, write_run


def compared(*paths, baseline=None, **options):
    options = Options(**options)
    return compare(load_groups(list(paths), baseline, options.metric), options)


def sizes(comparison):
    return {group.name: len(group.runs) for group in comparison.groups}


def test_groups_are_named_by_the_settings_that_differ(tmp_path):
    for number, (beta, seed) in enumerate([(0, 0), (0.1, 0), (0, 1), (0.1, 1), (0, 2)]):
        settings = {"grpo": {"beta": beta, "epsilon": 0.2}, "log": {"name": f"run {number}"}}
        write_run(tmp_path / f"run{number}", rising(), seed, settings)
    write_run(tmp_path / "run0.old-1", rising(), 0)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert sizes(compared(tmp_path, tmp_path / "run0")) == {"grpo.beta=0": 3, "grpo.beta=0.1": 2}
    chosen = compared(tmp_path, baseline=tmp_path / "run3")
    assert list(sizes(chosen).items()) == [("grpo.beta=0.1", 2), ("grpo.beta=0", 3)]
    with pytest.raises(InputError, match="--baseline holds 2 groups"):
        compared(tmp_path, baseline=tmp_path)


def test_rounding_counts_only_in_the_modes_that_round(tmp_path):
    def write(seed, mode, **more):
        write_run(tmp_path / str(seed), rising(), seed, {"precision": {"mode": mode, **more}})

    write(0, "fp32")
    write(1, "fp32", rounding="dither")
    write(2, "bf16-mixed", rounding="dither")
    assert sizes(compared(tmp_path)) == {"precision.mode=fp32": 2, "precision.mode=bf16-mixed": 1}
    write(3, "bf16-mixed")
    assert list(sizes(compared(tmp_path))) == [
        "precision.mode=fp32",
        "precision.mode=bf16-mixed precision.rounding=dither",
        "precision.mode=bf16-mixed precision.rounding=nearest",
    ]


def test_a_small_number_is_named_as_people_write_it(tmp_path):
    for number, rate in enumerate([2.5e-6, 1.5e-10]):
        write_run(tmp_path / str(number), rising(), 0, {"rate": rate})
    assert list(sizes(compared(tmp_path))) == ["rate=2.5e-6", "rate=1.5e-10"]


def test_a_name_holds_only_a_few_of_many_differences(tmp_path):
    for number in range(3):
        settings = {f"key{n}": number > 0 for n in range(9)} | {"telling": number}
        write_run(tmp_path / str(number), rising(), 0, settings)
    result = compared(tmp_path)
    assert list(sizes(result)) == [f"telling={number} and 9 more" for number in range(3)]
    assert len(result.groups[0].settings) == 10


def test_the_same_settings_before_and_after_a_change_of_code(tmp_path):
    old, new = write_group(tmp_path / "old"), write_group(tmp_path / "new", 0.5)
    assert sizes(compared(old, new)) == {"old": 3, "new": 3}
    assert sizes(compared(old / "seed=1")) == {"old/seed=1": 1}
    other_seeds = write_group(tmp_path / "more", seeds=[7, 8])
    assert sizes(compared(old, other_seeds)) == {tmp_path.name: 5}
    assert sizes(compared(other_seeds, baseline=old)) == {"old": 3, "more": 2}


def test_damaged_lines_are_skipped_and_a_half_written_last_one_goes_unmentioned(tmp_path):
    file = write_run(tmp_path / "run", [1.0] * 10) / "metrics.jsonl"
    text = file.read_text()
    file.write_text(text + '{"step": 11, "reward": 9')
    result = compared(tmp_path)
    assert (result.steps.last, result.groups[0].final.mean, result.notes) == (10, 1, [])
    file.write_text(text.replace('"step": 3', '\0"step": 3').replace('"step": 5,', '"step": "x",'))
    assert "skipped 2 of its lines as damaged, from line 3" in compared(tmp_path).notes[0]


def test_runs_of_unequal_length_are_compared_over_the_steps_that_they_share(tmp_path):
    for seed, steps in enumerate([40, 30, 2]):
        write_run(tmp_path / f"seed={seed}", list(range(1, steps + 1)), seed)
    result = compared(tmp_path)
    assert (result.steps.last, result.groups[0].final.mean) == (30, 29)
    assert "seed=2 ends at step 2, so it is left out" in result.notes[0]
    assert "Steps after 30 do not count" in result.notes[1]
    assert compared(tmp_path, steps=35).groups[0].seeds == [0]
    with pytest.raises(InputError, match="No run has reached step 41"):
        compared(tmp_path, steps=41)


def test_nan_is_a_gap_and_a_run_that_ends_in_it_is_named(tmp_path):
    write_run(tmp_path / "gaps", [1, math.nan, None, math.inf, "x", 1e308, *[1] * 14], 0)
    write_run(tmp_path / "diverged", [5] * 10 + [math.nan] * 10, 1)
    result = compared(tmp_path)
    assert (result.groups[0].final.mean, result.groups[0].area.mean) == (1, 1)
    assert "diverged has no finite reward from step 19 to 20" in result.notes[0]


def test_a_missing_metric(tmp_path):
    write_run(tmp_path / "a", [1, 2], 0, kl=[None, None], entropy=[1, 1])
    write_run(tmp_path / "b", [1, 2], 1)
    assert "b has no value of entropy" in compared(tmp_path, metric="entropy").notes[0]
    for metric, message in [("rewrd", "Did you mean reward"), ("kl", "null in every step")]:
        with pytest.raises(InputError, match=message):
            compared(tmp_path, metric=metric)
    with pytest.raises(InputError, match="No run has finished a step"):
        compared(write_run(tmp_path / "empty", []))


@pytest.mark.parametrize("text", ["[", "- 1", "a: &x [1]\nb: *x", "a: " + "[" * 5000])
def test_a_damaged_config_is_named(tmp_path, text):
    (write_run(tmp_path / "run", [1]) / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=r"config\.yaml is damaged"):
        compared(tmp_path)


def test_other_trainers_runs_are_grouped_by_their_paths_without_the_seed(tmp_path):
    for seed in (1, 2):
        for rate in ("slow", "fast"):
            with SummaryWriter(
                tmp_path / f"seed_{seed}/{rate}/runs/Dec01_10-00-0{seed}_host"
            ) as log:
                log.add_scalar("train/reward", seed, 1)
    assert sizes(compared(tmp_path)) == {"fast": 2, "slow": 2}


def test_trls_newest_state_logged_every_few_steps(tmp_path):
    for seed in (1, 2):
        for last in (90, 100):
            history = [
                {"step": step, "reward": seed * step / 100, "step_time": 2.0}
                for step in range(10, last + 1, 10)
            ]
            history += [{"step": last, "eval_reward": 0.5}, {"step": last, "train_runtime": 9}]
            folder = tmp_path / f"trl-seed{seed}" / f"checkpoint-{last}"
            folder.mkdir(parents=True)
            TrainerState(log_history=history).save_to_json(folder / "trainer_state.json")
    [group] = compared(tmp_path, threshold=0.2).groups
    assert (group.name, group.seeds, group.final.mean) == ("trl", [1, 2], 1.5)
    assert group.seconds_to_threshold.mean == 2 * group.steps_to_threshold.mean
    assert compared(tmp_path, metric="eval/reward").groups[0].final.mean == 0.5
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history})[:-9])
    with pytest.raises(InputError, match="half-written"):
        compared(tmp_path)


@pytest.mark.parametrize(
    ("reward", "length", "tokens", "new_style"),
    [
        ("critic/score/mean", "response_length/mean", "perf/total_num_tokens", False),  # verl
        ("train/reward", "train/mean_gen_tokens_per_sample", "train/total_num_tokens", True),
    ],
)
def test_event_files_with_a_resume_and_a_half_written_end(
    tmp_path, reward, length, tokens, new_style
):
    for launch, steps in enumerate([range(1, 7), range(4, 11)]):
        with SummaryWriter(tmp_path, filename_suffix=str(launch)) as writer:
            writer.add_text("notes", "no scalar")
            for step in steps:
                for tag, value in {reward: launch, length: 7, tokens: 50}.items():
                    writer.add_scalar(tag, value, step, 1000 + 5 * step, new_style=new_style)
    newest = max(tmp_path.iterdir())
    newest.write_bytes(newest.read_bytes()[:-7])
    [run] = load_groups([tmp_path], None, "reward")[0].runs
    assert list(run.curve("reward").values) == [0] * 3 + [1] * 7
    assert set(run.curve("completions/mean_length").values) == {7}
    assert run.curve(TOKENS).values[-1] == 50 * 9
    seconds = run.curve(SECONDS).values
    assert seconds[-1] - seconds[-4] == 15
    newest.write_bytes(b"not events, though named so")
    with pytest.raises(InputError, match="is damaged"):
        compared(tmp_path)


@pytest.mark.parametrize(
    ("schedule", "warmup", "groups"),
    [("constant", 0, 1), ("constant", 5, 1), ("constant", 0.1, 2), ("cosine", 0, 2)],
)
def test_length_sets_runs_apart_only_through_the_schedule(tmp_path, schedule, warmup, groups):
    optimizer = {"optimizer": {"schedule": schedule, "warmup_steps": warmup}}
    for seed, steps in enumerate((40, 50)):
        write_run(tmp_path / str(seed), rising(steps), seed, optimizer | {"steps": steps})
    assert len(compared(tmp_path).groups) == groups


def test_short_runs_and_a_constant_baseline_come_with_advice(tmp_path):
    for steps, rewards, count in (5, [1.0] * 5, 3), (50, rising(), 1):
        for rate in 1, 2:
            folder = tmp_path / str(steps) / str(rate)
            write_run(folder, rewards, settings={"rate": rate}, **{"eval/reward": rewards})
        notes = compared(tmp_path / str(steps)).notes
        assert len(notes) == count and "--metric eval/reward" in "".join(notes)
