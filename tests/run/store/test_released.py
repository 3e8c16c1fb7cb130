"""Run folders that releases wrote, with two shards and a prefetched batch, still open whole."""

import json
import shutil

import pytest
import xxhash
import yaml
from safetensors.torch import load_file

from cohort.comparing.readers import read_cohort
from made_up_runs import run_compare
from oracles import assert_close, of_step
from released_runs import RELEASED, lay_out
from runs import Run
from tiny_models import make_model

STORED = sorted(file.parent for file in RELEASED.glob("*/*/metrics.jsonl"))


@pytest.fixture(params=STORED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def stored(request, project):
    lay_out(project)
    project.config = f"{request.param.name.split('-')[0]}.yaml"
    shutil.copytree(request.param, project.folder / "out")
    return Run(request.param)


def test_it_exports_the_same_weights(project, stored):
    project.run("export", "out", "exported")
    for file in (stored.folder / "model").iterdir():
        assert (project.folder / "exported" / file.name).read_bytes() == file.read_bytes()

    project.run("export", "out", "merged", "--merge")
    expected = stored.folder.with_name(f"merged-{project.config}").with_suffix(".safetensors")
    # A merge is a matmul, whose last bit depends on the CPU.
    assert_close(load_file(project.folder / "merged/model.safetensors"), load_file(expected), 1e-7)


def test_it_resumes_as_the_release_went_on_and_compares_with_its_repeat(project, stored):
    shutil.rmtree(project.folder / "out/checkpoints/step_3")
    run = project.train("data.train=rows.jsonl")
    assert "after step 2" in run.stderr
    # Some releases show a plain prompt without its BOS.
    ours, theirs = (
        [s | {"prompt": s["prompt"].removeprefix("<s>")} for s in each.samples]
        for each in (run, stored)
    )
    for now, was in zip(ours, theirs, strict=True):
        assert {field: now[field] for field in was} == was  # a later release may add fields
    for name in ("loss", "kl", "grad_norm", "logprob_gap/mean"):
        assert run.column(name) == pytest.approx(stored.column(name), rel=1e-3), name
    assert_close(run.state(3), stored.state(3), atol=1e-5)  # an update is 1e-3
    was, now = (yaml.safe_load((each.folder / "config.yaml").read_text()) for each in (stored, run))
    assert now["precision"]["rounding"] == was["precision"].get("rounding", "nearest")

    report = run_compare(stored.folder, run.folder).stdout
    assert "data.train" in report
    was, now = (read_cohort(each.folder, []).settings for each in (stored, run))
    assert now == was | {"data.train": now["data.train"]}  # a new key needs its BEFORE_THE_KEY


@pytest.mark.parametrize("stored", [RELEASED / "4846df3/whole-14fffbae"], indirect=True)
def test_only_the_key_repeats_a_run_that_had_no_choice_of_rounding(project, stored):
    here = "data.train=rows.jsonl"
    refusal = project.train(here, "precision.rounding=dither", status=2).stderr
    assert 'precision.rounding is "dither"' in refusal and 'has "nearest"' in refusal

    project.config = stored.folder / "config.yaml"
    repeat = project.train(here, "precision.rounding=nearest", output="repeat")
    assert repeat.column("kl") == pytest.approx(stored.column("kl"), rel=1e-3)
    fresh = project.train(here, "--fresh")
    assert fresh.column("kl") != pytest.approx(stored.column("kl"), rel=1e-2)
    report = run_compare(stored.folder, fresh.folder).stdout
    assert "precision.rounding=nearest" in report and "precision.rounding=dither" in report


def test_a_run_that_began_inside_its_window_keeps_skipping_the_rows_that_pass_it(project):
    make_model(project.folder / "model", "mistral", sliding_window=24)  # which half the rows fit
    options = "model.path=model", "data.shuffle=false", "rollout.prompts_per_step=4"
    assert project.train(*options, "steps=1").column("dropped_rows") == [0]

    file = project.folder / "out/checkpoints/step_1/manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["checksum"], manifest["inputs"]["passes_window"]  # as releases without it wrote
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    file.write_text(json.dumps(manifest | {"checksum": xxhash.xxh3_64_hexdigest(text.encode())}))
    for steps in (2, 3):
        run = project.train(*options, f"steps={steps}")
        assert max(len(sample["prompt_ids"]) for sample in of_step(run.samples, steps)) <= 12
    assert run.metrics[-1]["dropped_rows"] > 0
