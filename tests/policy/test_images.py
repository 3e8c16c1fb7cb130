"""Images, against transformers with each model's own processor."""

import base64
import io
import json
import re
import signal

import openai
import pyarrow
import pytest
import torch
from peft import PeftModel
from pyarrow import parquet
from transformers import AutoImageProcessor

import families
from oracles import (
    ADAM,
    FP32,
    assert_gradient,
    assert_logprobs,
    of_step,
    plain_gradient,
    token_logprobs,
)
from runs import BUILD, PROGRAM, finish, long_but_for, read_lines
from tiny_models import edit_json
from vision_models import KINDS, Looking, make_vision_model, noise

# The first two rows have equal ids.
IMAGES = [[noise(0)], [noise(1)], [], [noise(2, 8, 20), noise(3, 16, 4)]]
ALL_ROWS = "rollout.prompts_per_step=4"


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def chat_with(images):
    parts = [{"type": "image"}] * len(images)
    return [{"role": "user", "content": [*parts[:1], {"type": "text", "text": "say"}, *parts[1:]]}]


def prepare(project, name, **settings):
    """Returns a function that opens a model for the oracles."""
    processor = make_vision_model(project.folder / "model", name, **settings)
    rows = ({"prompt": chat_with(each), "images": [*map(url, each)]} for each in IMAGES)
    project.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def looking(folder="model", images=lambda sample: IMAGES[sample["row"]]):
        return Looking(families.load(project.folder / folder), processor, images)

    return looking


def text_gradient(model, samples):
    gradient = plain_gradient(model, samples).items()
    return {n: g for n, g in gradient if "language_model" in n or "text_model" in n or "lm_" in n}


@pytest.mark.parametrize("name", long_but_for("qwen3_vl", grid=KINDS))
def test_prompts_logprobs_and_gradients_are_those_of_transformers(project, name):
    looking = prepare(project, name)
    model = looking()
    run = project.train(*FP32, ADAM, ALL_ROWS, "steps=1", "learner.micro_batch_tokens=48")
    for sample in run.samples:
        images = IMAGES[sample["row"]]
        text = model.processor.apply_chat_template(chat_with(images), add_generation_prompt=True)
        inputs = model.processor(text=[text], images=[images] if images else None)
        assert sample["prompt_ids"] == [*inputs["input_ids"][0]]
    assert run.column("logprob_gap/max") == [0]
    assert_logprobs(model, run.samples)
    assert_gradient(run, 1, text_gradient(model, run.samples))
    first = next(sample for sample in run.samples if sample["row"] == 0)
    other = token_logprobs(model, first | {"row": 1}).tolist()
    assert first["logprobs"] != pytest.approx(other, abs=1e-3)
    looking("out/model")  # which is whole
    assert sum("thumbnails" in sample for sample in run.samples) == 3


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_reuse_shards_a_worker_and_a_resume_change_no_bit(project, name):
    prepare(project, name)
    options = "model.path=model", ADAM, ALL_ROWS, "data.eval=rows.jsonl", "grpo.beta=0.1"
    plain = project.train(*options, output="plain")
    reused = project.train(*options, "learner.reuse_activations=true", output="reused")
    assert reused.samples == plain.samples and reused.weights.keys() == plain.weights.keys()
    assert all(torch.equal(reused.weights[key], each) for key, each in plain.weights.items())

    spread = *options, "learner.ranks=2", "rollout={workers: 1, max_staleness: 1}", "steps=3"
    whole = project.train(*spread, output="whole")
    assert of_step(whole.samples, 1) == of_step(plain.samples, 1)
    project.train(*spread, "steps=1")
    assert project.train(*spread).samples == whole.samples


@pytest.mark.long
def test_an_adapter_an_evaluation_and_a_teacher_with_its_own_tower(project):
    looking = prepare(project, "idefics3")
    make_vision_model(project.folder / "teacher", "idefics3", hidden_size=32)
    options = "teacher.path=teacher", "model.lora.rank=2", "data.eval=rows.jsonl", "steps=1"
    run = project.train(*FP32, ADAM, ALL_ROWS, *options)
    teacher = looking("teacher")
    gaps = [torch.tensor(s["logprobs"]) - token_logprobs(teacher, s) for s in run.samples]
    assert run.metrics[-1]["teacher/kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)
    model = looking()
    PeftModel.from_pretrained(model.model, run.folder / "model")
    assert_logprobs(model, of_step(read_lines(run.folder / "eval_samples.jsonl"), 1))


@pytest.mark.long
def test_the_published_form_of_qwen2_5_vl_and_verls_rows(project):
    looking = prepare(project, "qwen2_5_vl")
    model, file = looking(), project.folder / "model/config.json"
    text = json.loads(file.read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"]}
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    edit_json(file, "text_config", **text)
    rows = [
        {
            "prompt": [{"role": "user", "content": "say" + "<image>" * len(each)}],
            "images": [{"bytes": png(image), "path": None} for image in each],
        }
        for each in IMAGES
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), project.folder / "rows.parquet")
    reward = "def spread(completion_ids, images):\n"
    reward += "    return [sum(each.height for each in own) for own in images]"
    project.write("rewards.py", reward)
    run = project.train(*FP32, ALL_ROWS, "steps=1", "data={train: rows.parquet, shuffle: false}")
    assert_logprobs(model, run.samples)
    project.run("compare", "out", "--html", "page.html")
    assert '<img src="data:image/jpeg;base64,' in (project.folder / "page.html").read_text()
    assert {(s["row"], s["reward"]) for s in run.samples} == {(0, 8), (1, 8), (2, 0), (3, 24)}


@pytest.mark.long
def test_a_placeholder_is_never_sampled_after_an_image(project):
    looking = prepare(project, "qwen3_vl")
    placeholder = looking().model.config.image_token_id
    others = [id for id in range(placeholder) if id != 5]
    edit_json(project.folder / "model/generation_config.json", suppress_tokens=others)
    run = project.train(*FP32, ALL_ROWS, "steps=1")
    assert {s["row"] for s in run.samples if placeholder in s["completion_ids"]} == {2}


@pytest.mark.long
def test_a_warm_up_reads_images(project):
    model = prepare(project, "gemma3")()
    answer = [{"role": "assistant", "content": "so"}]
    rows = ({"messages": chat_with(each) + answer, "images": [*map(url, each)]} for each in IMAGES)
    project.write("warm.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    run = project.train(*FP32, "steps=1", "warmup={data: warm.jsonl, steps: 1, rows_per_step: 4}")
    samples = [sample for sample in run.samples if "warmup_step" in sample]
    loss = -torch.cat([token_logprobs(model, sample) for sample in samples]).mean().item()
    assert run.metrics[0]["warmup/loss"] == pytest.approx(loss, abs=1e-4)


CAMERA = """
import base64, io, random
from PIL import Image

def picture(seed):
    return Image.frombytes("RGB", (12, 8), random.Random(seed).randbytes(288))

def look():
    '''Looks.'''
    return [{"type": "text", "text": "seen"}, {"type": "image", "image": picture(7)}]

async def agent(client, row):
    def part(image):
        image.save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    parts = [*map(part, row["images"]), {"type": "text", "text": "a"}]
    messages = [{"role": "user", "content": parts}]
    for _ in range(2):
        reply = await client.chat.completions.create(model="m", messages=messages, max_tokens=4)
        messages += [{"role": "assistant", "content": reply.choices[0].message.content}]
        messages += [{"role": "user", "content": [part(picture(7))]}]
    return 0
"""


def assert_episodes(run, model):
    assert run.column("logprob_gap/max") == [0] and any(0 in s["mask"] for s in run.samples)
    for sample in run.samples:
        expected = token_logprobs(model, sample) * torch.tensor(sample["mask"])
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert_gradient(run, 1, text_gradient(model, run.samples))


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_an_agent_sends_images_in_any_turn(project, name):
    looking = prepare(project, name)
    project.write("camera.py", CAMERA)
    agent = "rollout={agent: 'camera.py:agent', max_completion_length: 200}"
    run = project.train(*FP32, ADAM, ALL_ROWS, "steps=1", agent, "learner.reuse_activations=true")
    assert {sample["part"] for sample in run.samples} == {0}
    assert_episodes(run, looking(images=lambda sample: [*IMAGES[sample["row"]], noise(7)]))


@pytest.mark.long
def test_a_resume_and_a_branch_keep_the_episodes_that_were_sampled_ahead(project):
    prepare(project, "qwen3_vl")
    project.write("camera.py", CAMERA.replace("return 0", "return len(messages[1]['content'])"))
    rollout = "{agent: 'camera.py:agent', max_completion_length: 200, workers: 1, max_staleness: 1}"
    options = "model.path=model", ADAM, ALL_ROWS, f"rollout={rollout}"
    whole = project.train(*options, "steps=3", output="whole")
    project.train(*options, "steps=1")
    assert len([*project.folder.glob("out/checkpoints/step_1/features/*")]) == 5  # one a picture
    project.train(*options, "steps=3").assert_repeats(whole)

    # The saved features are of no use to a teacher that the trunk lacked.
    make_vision_model(project.folder / "teacher", "qwen3_vl", hidden_size=32)
    for output, version, more in ("same", 2, []), ("taught", 3, ["teacher.path=teacher"]):
        branch = project.train(*options, "steps=4", "--from", "out", *more, output=output)
        assert {sample["version"] for sample in of_step(branch.samples, 4)} == {version}


@pytest.mark.long
@pytest.mark.parametrize("key", ["data.train", "warmup.data"])
def test_a_resume_notices_an_edit_to_an_image_that_a_row_names(project, key):
    prepare(project, "qwen3_vl")
    for name in "data.train", "warmup.data":
        noise(0).save(project.folder / f"{name}.png")
        row = {"prompt": "a", "completion": "b", "image": f"{name}.png"}
        project.write(f"{name}.jsonl", json.dumps(row))
    options = "model.path=model", "data.train=data.train.jsonl"
    options += ("warmup={data: warmup.data.jsonl, steps: 1}",)
    project.train(*options, "steps=1")
    project.train(*options, "steps=2")
    smaller = "data.processor_kwargs.max_pixels=100"
    project.train(*options, "steps=3", "--from", "out", smaller, output="branch")
    noise(1).save(project.folder / f"{key}.png")
    assert f"{key} holds or yields other rows" in project.train(*options, status=2).stderr


@pytest.mark.long
def test_check_counts_the_tower_once_and_not_as_each_reward_process(project):
    prepare(project, "qwen3_vl")
    project.use_processes_of(PROGRAM)
    text = project.run("check", "run.yaml", "model.path=model", "reward_workers=4")[0]
    patterns = r"processes: about (\S+)", r"(\S+) for each reward", r"towers take (\S+)"
    others, reward, tower = (float(re.search(each, text)[1]) for each in patterns)
    assert reward < tower / 2 and others > tower + 4 * reward


@pytest.mark.long
def test_a_tool_returns_an_image(project):
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    looking = prepare(project, "qwen3_vl", added=[call])
    kept = {looking().processor.tokenizer.convert_tokens_to_ids(call), 200}
    suppressed = [id for id in range(max(kept)) if id not in kept]
    edit_json(project.folder / "model/generation_config.json", suppress_tokens=suppressed)
    project.write("camera.py", CAMERA)
    tools = "rollout={tools: ['camera.py:look'], max_turns: 2, max_completion_length: 999}"
    run = project.train(*FP32, ADAM, ALL_ROWS, "steps=1", tools)

    def images(sample):
        results = [each for each in sample["messages"] if each["role"] == "tool"]
        return IMAGES[sample["row"]] + [noise(7)] * len(results)

    assert_episodes(run, looking(images=images))


@pytest.mark.long
def test_serve_takes_data_urls_and_reads_no_file(project):
    model = prepare(project, "qwen2_5_vl")()
    IMAGES[0][0].save(project.folder / "secret.png")
    server = project.start("serve", "model", "--port", "0", "precision.mode=fp32")
    base_url, key = (server.stdout.readline().strip().partition("=")[2] for _ in range(2))
    client = openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=60)

    def ask(place):
        parts = [{"type": "image_url", "image_url": {"url": place}}, {"type": "text", "text": "a"}]
        more = {"max_tokens": 5, "logprobs": True, "extra_body": {"return_token_ids": True}}
        messages = [{"role": "user", "content": parts}]
        return client.chat.completions.create(model="m", messages=messages, **more)

    answer = ask(url(IMAGES[0][0]))
    [choice] = answer.choices
    sample = {"row": 0, "prompt_ids": answer.prompt_token_ids, "completion_ids": choice.token_ids}
    assert_logprobs(model, [sample | {"logprobs": [t.logprob for t in choice.logprobs.content]}])
    for place in (str(project.folder / "secret.png"), f"{base_url}/models"):
        with pytest.raises(openai.BadRequestError, match="fetches no address"):
            ask(place)
    server.send_signal(signal.SIGINT)
    finish(server, status=130)


@pytest.mark.parametrize(
    ("name", "kwargs", "is_nested"),
    [("idefics3", {"do_image_splitting": False}, False), ("qwen3_vl", {"max_pixels": 100}, True)],
)
def test_the_saved_processor_has_the_runs_settings(project, name, kwargs, is_nested):
    def pixels(folder, **kwargs):
        processor = AutoImageProcessor.from_pretrained(project.folder / folder, **kwargs)
        return processor([noise(0, 20, 20)], return_tensors="pt")["pixel_values"].tolist()

    make_vision_model(folder := project.folder / "model", name)
    project.write("rows.jsonl", json.dumps({"prompt": chat_with([])}))
    if is_nested:  # as transformers 5 saves a whole processor
        apart = folder / "preprocessor_config.json"
        edit_json(folder / "processor_config.json", image_processor=json.loads(apart.read_text()))
        apart.unlink()
    project.train("model.path=model", "steps=1", f"data.processor_kwargs={json.dumps(kwargs)}")
    project.run("export", "out", "exported")
    assert pixels("out/model") == pixels("exported") == pixels("model", **kwargs) != pixels("model")


@pytest.mark.long
def test_settings_that_cannot_be_honoured_are_refused(project):
    assert "only text" in project.refusal("data.image_column=picture")
    prepare(project, "gemma3")
    assert "has no such column" in project.refusal("model.path=model", "data.image_column=photo")
    assert "has sise" in project.refusal("model.path=model", "data.processor_kwargs.sise=1")
    assert "teacher's image processor" in project.refusal(*text_teacher(project))
    project.write("rows.jsonl", '{"prompt": "a", "photo": "a.png"}')
    assert "set data.image_column: photo" in project.run("check", "run.yaml", "model.path=model")[1]
    project.write(
        "rows.jsonl", '{"prompt": "a"}\n' + json.dumps({"prompt": "a", "image": url(noise(0))})
    )
    assert "Prompt of row 1" in project.run("check", "run.yaml", "model.path=model")[0]
    project.write("rows.jsonl", '{"prompt": "a"}\n{"prompt": "a", "image": "no.png"}')
    assert "rows.jsonl:2: the image" in project.refusal("model.path=model")


def text_teacher(project):
    make_vision_model(folder := project.folder / "teacher", "gemma3")
    (folder / "preprocessor_config.json").unlink()
    return "model.path=model", "teacher.path=teacher"


@pytest.mark.cuda_build(only=True)
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_the_stand_in_agrees_with_transformers(project, name):
    model = prepare(project, name, dtype=torch.float16)()
    project.program = BUILD / "cohort_stand_in"
    fp16 = "precision={mode: fp16-mixed, initial_scale_power: 8}"
    options = "model.path=model", ADAM, ALL_ROWS, "steps=1", "grpo.correction=none"
    run = project.train(*options, fp16)
    assert_logprobs(model, run.samples, 0.03)
    assert_gradient(run, 1, text_gradient(model, run.samples), 0.03)
