"""The Python API, on the real program."""

import collections
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from pathlib import Path
from random import randrange
from unittest.mock import patch

import psutil
import pytest
import torch
import yaml
from datasets import Dataset, IterableDataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, LlamaForCausalLM, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import cohort
import families
from cohort import GRPOConfig, GRPOTrainer
from cohort.api.script import Script
from oracles import assert_logprobs, of_step
from runs import (
    PROGRAM,
    TIMEOUT_S,
    Run,
    children_of,
    finish,
    read_lines,
    run_in_one_process,
    wait_until,
)
from tiny_models import load_model, make_family, make_tokenizer
from tool_models import make_calling_model

ROWS = Dataset.from_dict({"prompt": [f"{n}+{n}=" for n in range(12)], "answer": range(12)})
QUICK = {"max_completion_length": 6, "num_generations": 4, "max_steps": 4, "learning_rate": 1e-3}
QUICK |= {"logging_steps": 1, "disable_tqdm": True, "lr_scheduler_type": "constant"}


def make_trainer(model, output="out", settings=(), **more):
    more = {"train_dataset": ROWS} | more
    more.setdefault(
        "reward_funcs", lambda completion_ids, **_: [sum(i) % 17 for i in completion_ids]
    )
    model = str(model) if isinstance(model, Path) else model
    return GRPOTrainer(model, args=GRPOConfig(output, **QUICK | dict(settings)), **more)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def supervisor_of(output):
    setting = f'output="{Path(output).absolute()}"'
    [found] = [each for each in psutil.Process().children() if setting in each.cmdline()]
    return found


class Recorder(TrainerCallback):
    """At the end of a step, it sets the flag of the control that `flags` has for it."""

    def __init__(self, **flags):
        self.flags, self.events = flags, []
        for name in "train_begin log save evaluate epoch_end train_end".split():
            setattr(self, f"on_{name}", self._recorder_of(name))

    def _recorder_of(self, name):
        return lambda args, state, control, **_: self.events.append(f"{name} {state.global_step}")

    def on_step_end(self, args, state, control, **_):
        for flag, step in self.flags.items():
            if state.global_step == step:
                setattr(control, flag, True)


def test_objects_go_in_and_the_trained_model_comes_out(tiny_model):
    model, tokenizer = load_model(tiny_model), make_tokenizer()
    model.model.norm.weight.data *= 2
    tokenizer.chat_template = "ask {{ messages[0].content }}"
    chats = ROWS.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})

    async def by_answer(answer, completions, trainer_state, **_):
        return [trainer_state.global_step if a % 2 else float("nan") for a in answer]

    rewards = [lambda completion_ids, **_: [len(set(i)) for i in completion_ids], by_answer]
    settings = {"reward_weights": [1, 0.5], "logging_steps": 2, "log_completions": True}
    trainer = make_trainer(
        model,
        "out",
        settings,
        reward_funcs=rewards,
        train_dataset=chats,
        processing_class=tokenizer,
    )
    assert trainer.train().global_step == 4
    for sample in trainer.run.samples:
        assert sample["prompt"] == f"ask {sample['row']}+{sample['row']}="
        assert sample["rewards"]["by_answer"] == (sample["step"] - 1 if sample["row"] % 2 else None)
    first, second, _ = trainer.state.log_history
    assert (first["step"], second["step"]) == (2, 4)
    assert first["reward"] == pytest.approx(sum(m["reward"] for m in trainer.run.metrics[:2]) / 2)
    assert "rewards/<lambda>/mean" in first

    trainer.save_model("saved")
    assert trainer.model is model
    assert_same_weights(model, load_model("saved"))
    start = load_model(tiny_model)
    assert not torch.equal(model.lm_head.weight, start.lm_head.weight)
    assert torch.allclose(model.model.norm.weight, 2 * start.model.norm.weight, atol=0.01)
    assert AutoTokenizer.from_pretrained("saved").chat_template == tokenizer.chat_template


@pytest.mark.parametrize("form", ["name", "object", "peft"])
def test_lora(tiny_model, form):
    lora = LoraConfig(r=2, lora_alpha=4, task_type="CAUSAL_LM")
    model = tiny_model if form == "name" else load_model(tiny_model)
    if form == "peft":
        model, lora = get_peft_model(model, lora), None
    tokenizer = make_tokenizer() if form == "name" else None
    trainer = make_trainer(model, peft_config=lora, processing_class=tokenizer)
    trainer.train()
    shutil.copytree(tiny_model, "saved")
    trainer.save_model("saved")
    assert Path("saved/model.safetensors").exists()
    settings = json.loads(Path("saved/adapter_config.json").read_text())
    assert (settings["r"], settings["base_model_name_or_path"]) == (2, str(tiny_model))
    assert sorted(settings["target_modules"]) == ["q_proj", "v_proj"]
    saved = PeftModel.from_pretrained(load_model(tiny_model), "saved")
    assert_same_weights(trainer.model, saved)
    assert all(weight.any() for name, weight in saved.named_parameters() if "lora_B" in name)


@pytest.mark.long
@pytest.mark.parametrize(
    "lora", [None, LoraConfig(target_modules="all-linear")], ids=["whole", "lora"]
)
def test_a_wrapped_model_comes_back_in_its_wrapper(tmp_path, lora):
    base = make_family(tmp_path / "model", "wrapped qwen3_5")
    trainer = make_trainer(base, settings={"max_steps": 1}, peft_config=lora)
    trainer.train()
    written = trainer.run.model_path
    saved = (
        PeftModel.from_pretrained(families.load(base), written) if lora else families.load(written)
    )
    # The script's own model also has adapters on its tower, which text gives no gradient.
    ours, theirs = (
        {
            name: each
            for name, each in model.state_dict().items()
            if not lora or "visual" not in name
        }
        for model in (trainer.model, saved)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_callbacks_log_evaluate_save_and_stop_and_a_resume_repeats(tiny_model):
    whole = make_trainer(tiny_model, "whole")
    whole.train()
    recorder = Recorder(should_save=1, should_evaluate=2, should_training_stop=3)
    trainer = make_trainer(tiny_model, callbacks=[recorder], eval_dataset={"few": ROWS.take(2)})
    assert trainer.train().global_step == 3
    assert recorder.events == [
        *("train_begin 0", "log 1", "save 1", "log 2", "log 2", "evaluate 2"),
        *("log 3", "epoch_end 3", "log 3", "train_end 3"),
    ]
    assert trainer.state.log_history[2]["eval_few_rows"] == 2
    assert trainer.run.metrics[1]["eval/few/rows"] == 2 and len(trainer.run.metrics) == 3
    assert Run(Path("out")).log("text-worker").count("tokenizer") == 1  # nothing has restarted
    trainer.save_model("stopped")
    assert load_model("stopped")

    again = make_trainer(tiny_model)
    again.train(resume_from_checkpoint=True)
    Run(Path("out")).assert_repeats(Run(Path("whole")))
    assert [log["step"] for log in again.state.log_history] == [1, 2, 3, 4, 4]
    make_trainer(tiny_model).train(resume_from_checkpoint="out/checkpoint-1")
    Run(Path("out")).assert_repeats(Run(Path("whole")))
    assert Path("out/checkpoints/checkpoint-4.old-1/model.safetensors").exists()
    again.train()  # a new run, from the trained weights
    assert Path("out.old-1/checkpoint-1").exists() and again.run.samples != whole.run.samples


def test_a_callback_saves_the_weights_of_its_step_and_a_failure_leaves_the_last(tiny_model):
    class Saving(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.save_model(f"at-{state.global_step}")
            assert trainer.run.metrics[-1]["step"] == state.global_step
            if state.global_step == 2:
                raise OSError("The disk is full.")

    settings = {"cohort": {"learner.ranks": 2}}
    trainer = make_trainer(load_model(tiny_model), "out", settings, callbacks=[Saving])
    with pytest.raises(OSError, match="The disk is full"):
        trainer.train()
    short = make_trainer(tiny_model, "short", settings | {"max_steps": 1})
    short.train()
    assert_same_weights(load_model("at-1"), load_model("short/model"))
    assert_same_weights(trainer.model, load_model("at-2"))
    assert_same_weights(trainer.model, load_model("out/checkpoint-2"))
    make_trainer(tiny_model, "short", {"max_steps": 1}).train()
    with pytest.raises(RuntimeError, match="Another run has taken"):
        short.save_model("late")


def test_a_named_model_is_read_only_if_something_uses_a_weight(tiny_model):
    with patch.object(LlamaForCausalLM, "from_pretrained", side_effect=AssertionError):
        for lora in (None, LoraConfig()):
            trainer = make_trainer(tiny_model, settings={"max_steps": 1}, peft_config=lora)
            trainer.train()
            trainer.save_model("saved")
            assert trainer.model.num_parameters() > 10_000
    assert yaml.safe_load(Path("out.old-1/config.yaml").read_text())["model"]["path"] == str(
        tiny_model
    )


@pytest.mark.long
def test_a_resume_has_the_runs_own_model_wherever_its_folder_is_and_refuses_another(tiny_model):
    def make(output, steps, model=tiny_model):
        torch.manual_seed(steps)  # so that each start draws other embeddings
        model, tokenizer = load_model(model), make_tokenizer()
        model.resize_token_embeddings(len(tokenizer) + 2, mean_resizing=False)
        more = {"peft_config": LoraConfig(), "processing_class": tokenizer}
        return make_trainer(model, output, {"max_steps": steps}, **more)

    first = make("out", 1)
    first.train()
    Path("out").rename("moved")
    second = make("moved", 2)
    second.train(resume_from_checkpoint=True)
    assert torch.equal(*(each.model.get_input_embeddings().weight for each in (first, second)))
    with pytest.raises(ValueError, match="has another model"):
        make("moved", 3, shutil.copytree(tiny_model, "other")).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="leaves no room"):
        make_trainer(load_model(tiny_model), "moved", {"max_completion_length": 9999}).train()
    assert len([*Path("moved/inputs").iterdir()]) == 2


@pytest.mark.long
def test_a_lone_checkpoint_resumes_and_its_weights_are_there_as_training_begins(tiny_model):
    class Peek(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            assert_same_weights(model, PeftModel.from_pretrained(load_model(tiny_model), "copy"))

    whole = make_trainer(tiny_model, "whole", {"save_steps": 2}, peft_config=LoraConfig())
    whole.train()
    shutil.copytree("whole/checkpoint-2", "copy")
    expected = whole.model.state_dict()
    shutil.rmtree("whole")
    again = make_trainer(tiny_model, peft_config=LoraConfig(), callbacks=[Peek])
    again.train(resume_from_checkpoint="copy")
    torch.testing.assert_close(again.model.state_dict(), expected, rtol=0, atol=0)


def test_a_second_training_and_later_settings_begin_from_the_first(tiny_model):
    class Peek(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            assert_same_weights(model, load_model("first"))

    trainer = make_trainer(tiny_model, settings={"max_steps": 1})
    trainer.train()
    trainer.model.generation_config.eos_token_id = [5]
    trainer.save_model("first")
    assert load_model("first").generation_config.eos_token_id == [5]
    trainer.add_callback(Peek)
    trainer.train()


def test_a_killed_run_leaves_the_model_usable_and_a_caught_error_ends_the_run(tiny_model):
    class Killing(TrainerCallback):
        def on_step_end(self, *_, **__):
            supervisor_of("out").kill()

    model = load_model(tiny_model)
    with pytest.raises(RuntimeError, match="status -9"):
        make_trainer(model, callbacks=[Killing]).train()
    assert_same_weights(model, load_model(tiny_model))

    class Forgiving(TrainerCallback):
        def on_step_end(self, *_, **__):
            with pytest.raises(KeyError):
                trainer.evaluate([{"prompt": "a"}])

    reward = lambda **columns: columns["answer"]  # noqa: E731
    trainer = make_trainer(model, "other", reward_funcs=reward, callbacks=[Forgiving])
    with pytest.raises(KeyError, match="answer"):
        trainer.train()


def test_the_rows_are_the_scripts_own_and_are_drawn_when_a_batch_needs_them(tiny_model):
    class Sums(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            reads.append(index)
            row = {"prompt": str(len(reads)), "check": threading.Lock(), "read": len(reads)}
            return row | {"number": 5 if index % 2 else 0.5}

    def reward(prompts, read, check, number, **_):
        assert prompts == [*map(str, read)] and not check[0].locked()
        kinds.update(map(type, number))
        return read

    reads, kinds = [], set()
    make_trainer(tiny_model, train_dataset=Sums(), reward_funcs=reward).train()
    assert len(reads) == 4 * 2 and kinds == {int, float}

    answers = set()
    rows = [{"prompt": "a"}, {"prompt": "b", "answer": "5"}]
    seeing = lambda answer, **_: answers.update(answer) or [0] * len(answer)  # noqa: E731
    make_trainer(
        tiny_model, "list", {"max_steps": 1}, train_dataset=rows, reward_funcs=seeing
    ).train()
    assert answers == {None, "5"}


def test_a_named_reward_runs_in_a_process_that_can_die(tiny_model):
    code = "import os\ndef odd(answer):\n"
    code += " return [os._exit(1) if each == 1 else os.getpid() for each in answer]"
    Path("rewards.py").write_text(code)
    rewards = [lambda prompts, **_: [os.getpid()] * len(prompts), "rewards.py:odd"]
    settings = {"max_steps": 1, "shuffle_dataset": False, "log_completions": True}
    trainer = make_trainer(tiny_model, "out", settings, reward_funcs=rewards)
    trainer.train()
    first = trainer.run.samples[0]["rewards"]
    assert first["<lambda>"] == os.getpid() != first["odd"]
    assert trainer.run.metrics[0]["reward_failures"] == 4


def test_a_call_past_its_deadline_stops_the_run_with_a_save(tiny_model):
    def stuck(completions, trainer_state, **_):
        time.sleep(TIMEOUT_S * trainer_state.global_step)
        return [*map(len, completions)]

    settings = {"cohort": {"rewards.0.timeout_s": 0.5}}
    trainer = make_trainer(tiny_model, "out", settings, reward_funcs=stuck)
    with pytest.raises(RuntimeError, match=r"The reward stuck ran past its timeout_s of 0\.5"):
        trainer.train()
    assert get_last_checkpoint("out") == "out/checkpoint-1"


@pytest.mark.processes
def test_the_script_serves_a_text_worker_that_replaces_a_lost_one(tiny_model):
    def killing(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 1 and not killed:
            killed.append(children_of(supervisor_of("out"))["text-worker"].kill())
        return [sum(ids) % 17 for ids in completion_ids]

    killed = [None]
    more = {"reward_funcs": killing, "train_dataset": ROWS.to_iterable_dataset()}
    make_trainer(tiny_model, "calm", {"max_steps": 3}, **more).train()
    killed.clear()
    make_trainer(tiny_model, "out", {"max_steps": 3}, **more).train()
    assert killed
    Run(Path("out")).assert_repeats(Run(Path("calm")))


@pytest.mark.long
def test_loggers_upload_checkpoints_and_the_final_model(tiny_model, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_LOG_MODEL": "checkpoint", "WANDB_SILENT": "true"}
    variables |= {
        f"WANDB_{kind}_DIR": os.path.abspath(kind) for kind in ("CACHE", "DATA", "CONFIG")
    }
    variables |= {"MLFLOW_TRACKING_URI": Path("mlruns").absolute().as_uri()}
    for name, value in (variables | {"HF_MLFLOW_LOG_ARTIFACTS": "1"}).items():
        monkeypatch.setenv(name, value)
    import wandb

    artifacts = {}
    keep = lambda artifact, **_: artifacts.update({artifact.name: [*artifact.manifest.entries]})  # noqa: E731
    settings = {"report_to": ["wandb", "mlflow"], "max_steps": 1}
    with patch("wandb.sdk.wandb_run.Run.log_artifact", lambda _, *a, **k: keep(*a, **k)):
        make_trainer(tiny_model, "out", settings).train()
    wandb.finish()
    assert artifacts and all("model.safetensors" in files for files in artifacts.values())
    assert any(Path("mlruns").rglob("checkpoint-1/model.safetensors"))


def test_an_interrupt_during_a_reward_saves_and_the_resume_repeats(tiny_model):
    def noisy(completions, trainer_state, **_):
        scores = [random.random() for _ in completions]
        if trainer_state.global_step == 2 and interrupts:
            signal.raise_signal(interrupts.pop())
        return scores

    interrupts = []
    make_trainer(tiny_model, "calm", reward_funcs=noisy).train()
    interrupts.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        make_trainer(tiny_model, reward_funcs=noisy).train()
    assert get_last_checkpoint("out") == "out/checkpoint-2"
    make_trainer(tiny_model, reward_funcs=noisy).train(get_last_checkpoint("out"))
    Run(Path("out")).assert_repeats(Run(Path("calm")))


def test_tools_an_environment_and_a_stream_of_rows(tmp_path):
    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        return database.execute("select 2 * ?", [number]).fetchone()[0]  # only on its own thread

    database, problems = sqlite3.connect(":memory:"), collections.defaultdict(set)

    class Game:
        def reset(self, prompt):
            problems[prompt].add(randrange(10**9))
            return " go"

        def get_reward(self):
            return 1

    rows = IterableDataset.from_generator(lambda: ({"prompt": str(n)} for n in range(10**9)))
    settings = {"max_completion_length": 80, "max_steps": 1, "max_tool_calling_iterations": 1}
    more = {"tools": [double], "environment_factory": Game, "train_dataset": rows}
    trainer = make_trainer(make_calling_model(tmp_path / "model"), "out", settings, **more)
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["tools/call_frequency"] > 0 and log["turns/mean"] <= 2
    assert log["rewards/Game/mean"] == 1 and log["tools/failure_frequency"] == 0
    assert [*map(len, problems.values())] == [1, 1] and len(set.union(*problems.values())) == 2


def test_errors_are_exceptions(tiny_model):
    with pytest.raises(ValueError, match=r"^rollout\.worker is not a config key"):
        make_trainer(tiny_model, "out", {"cohort": {"rollout.worker": 1}}).train()
    with pytest.raises(ValueError, match=r"The reward <lambda> returned \[1\], not a list of 8"):
        make_trainer(tiny_model, reward_funcs=lambda **_: [1]).train()
    refusal = run_in_one_process("train", "out/config.yaml", "output=again")
    assert refusal.returncode == 2 and "objects of the script" in refusal.stderr


def test_push_to_hub_uploads_the_model_and_nothing_else_of_the_run(tiny_model):
    uploaded = {}

    def upload_folder(folder_path, **_):
        uploaded.update({file.name: file.read_bytes() for file in folder_path.iterdir()})

    with patch("huggingface_hub.HfApi", autospec=True) as hub:
        hub.return_value.upload_folder.side_effect = upload_folder
        settings = {"push_to_hub": True, "hub_model_id": "me/sums", "hub_private_repo": True}
        make_trainer(tiny_model, "out", settings).train()
        hub.return_value.auth_check.side_effect = PermissionError
        with pytest.raises(PermissionError):
            make_trainer(tiny_model, "refused", settings).train()
    assert not Path("refused/metrics.jsonl").exists()
    hub.return_value.create_repo.assert_called_with("me/sums", private=True, exist_ok=True)
    card = uploaded.pop("README.md").decode()
    assert "grpo" in card and str(tiny_model) not in card
    assert uploaded == {file.name: file.read_bytes() for file in Path("out/model").iterdir()}


@pytest.mark.long
def test_train_and_compare_take_cohorts_own_configs(project, baseline, capsys):
    calls = 0

    def spread(completion_ids):
        nonlocal calls
        calls += 1
        return [sum(ids) % 17 / 17 for ids in completion_ids]

    config = json.loads(Path("run.yaml").read_text())
    run = cohort.train(config, rewards=[spread], steps=1)
    assert cohort.train(config, rewards=[spread], steps=2) == run  # which resumes it
    assert run.samples == baseline().samples and len(run.metrics) == 2
    assert (run.model_path / "model.safetensors").exists()
    rows = read_lines(Path("rows.jsonl"))
    served = cohort.train(config, rewards=[spread], data={"train": rows}, output="served")
    assert served.samples == run.samples
    other = cohort.train("run.yaml", optimizer={"learning_rate": 0}, output=Path("still"))
    capsys.readouterr()
    assert len(cohort.compare([run, other]).groups) == 2
    assert "learning_rate" in capsys.readouterr().out


def test_an_edit_makes_another_function():
    def reference(text, scale=1):
        script = {"__name__": "script", "SCALE": scale}
        exec(
            f"def count(t): return sum(c == {text!r} for c in t) * SCALE\nf = lambda t: count(t)",
            script,
        )
        return Script().add_function("reward", script["f"])

    assert reference("a") == reference("a")
    assert len({reference("a"), reference("b"), reference("a", scale=2)}) == 3


PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.mark.long
def test_runs_that_differ_in_their_seed_are_one_group(tiny_model):
    for seed in (0, 1):
        make_trainer(load_model(tiny_model), f"runs/{seed}", {"seed": seed}).train()
    assert [len(group.runs) for group in cohort.compare("runs").groups] == [2]


SCRIPT = """
import sys
from cohort import GRPOConfig, GRPOTrainer
args = GRPOConfig("out", max_steps=2, max_completion_length=4, num_generations=4, use_cpu=True)
rows = [{"prompt": str(n)} for n in range(9)]
trainer = GRPOTrainer(sys.argv[1], lambda completions, **_: map(len, completions), args, rows)
print("ended at", trainer.train().global_step)
trainer.save_model("saved")
"""


@pytest.mark.long
@pytest.mark.parametrize("machines", [1, 2])
def test_a_script_that_torchrun_starts_twice_makes_one_run(tiny_model, machines):
    Path("script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PROGRAM, "python", "-m", "torch.distributed.run", f"--nnodes={machines}"]
    command += [
        f"--nproc-per-node={2 // machines}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    launchers = [
        subprocess.Popen([*command, f"--node-rank={index}", "script.py", tiny_model], **PIPES)
        for index in range(machines)
    ]
    assert "".join(finish(launcher)[0] for launcher in launchers).count("ended at 2") == 2
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (config["learner"]["ranks"], config["rollout"]["prompts_per_step"]) == (2, 4)
    assert not Path("out.old-1").exists() and load_model("saved")


CELL = """
from cohort import GRPOConfig, GRPOTrainer
args = GRPOConfig("out", max_steps=10**6, max_completion_length=4, logging_steps=10**6)
args.disable_tqdm = False
reward = lambda completions, **_: [len(text) for text in completions]
trainer = GRPOTrainer({model!r}, reward, args, [{{"prompt": "a"}}])
trainer.train(resume_from_checkpoint={resumes})
"""


@pytest.mark.long
def test_a_notebook_resumes_after_its_kernel_restarts(tiny_model):
    """With NOTEBOOK_PYTHON, the kernel is that of an environment in which pip installed cohort."""
    from jupyter_client import KernelManager

    installed = os.environ.get("NOTEBOOK_PYTHON")
    python = [installed] if installed else [str(PROGRAM), "python"]
    kernel, run = KernelManager(transport="ipc", ip=os.path.abspath("k")), Run(Path("out"))
    kernel.kernel_spec.argv[:] = [*python, "-m", "ipykernel", "-f", "{connection_file}"]
    kernel.start_kernel(env={"PATH": os.environ["PATH"]} if installed else os.environ)
    client = kernel.client()  # the only one: a second would have its identity, and get no answers
    try:
        client.wait_for_ready(TIMEOUT_S)
        client.execute(CELL.format(model=str(tiny_model), resumes=False))
        wait_until(lambda: len(run.metrics) >= 2, TIMEOUT_S)
        kernel.restart_kernel(now=True)
        wait_until(lambda: run.checkpoints)
        [saved] = run.checkpoints
        client.wait_for_ready(TIMEOUT_S)
        cell = CELL.replace("10**6,", f"{saved + 2},", 1).format(
            model=str(tiny_model), resumes=True
        )
        outputs = []
        reply = client.execute_interactive(cell, timeout=TIMEOUT_S, output_hook=outputs.append)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    shown = "".join(output["content"].get("text", "") for output in outputs)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert f"after step {saved}" in shown and f"{saved + 2}/{saved + 2}" in shown, shown
    assert "has changed" not in shown
    assert run.column("step") == [*range(1, saved + 3)]


def test_a_scripts_loss_runs_there_and_its_rewards_state_is_resumed(tiny_model):
    class Counting:
        calls = 0

        def __call__(self, completion_ids, **_):
            self.calls += 1
            return [sum(ids) % (self.calls + 5) for ids in completion_ids]

        def state_dict(self):
            return self.calls

        def load_state_dict(self, calls):
            self.calls = calls

    steps = []

    def loss(logprobs, advantages, step, answer, **_):
        steps.append(step)
        return -logprobs * advantages, {"answer": torch.tensor(answer)}

    built_in = make_trainer(tiny_model, "built-in", reward_funcs=Counting())
    built_in.train()
    for updates in 2, 4:
        more = {"reward_funcs": Counting(), "compute_loss_func": loss}
        trainer = make_trainer(tiny_model, "out", {"max_steps": updates}, **more)
        trainer.train(resume_from_checkpoint=updates == 4)
    assert_same_weights(trainer.model, built_in.model)
    assert steps == [1, 2, 3, 4] and 0 < trainer.state.log_history[0]["answer"] < 11


@pytest.mark.long
def test_a_scripts_faulty_loss_raises_there_after_a_save(tiny_model):
    def my_loss(logprobs, step):
        return logprobs.sum() if step == 3 else logprobs

    trainer = make_trainer(tiny_model, compute_loss_func=my_loss)
    with pytest.raises(ValueError, match=r"The loss my_loss returned the shape \[\]"):
        trainer.train()
    assert trainer.run.saved_step == 2


@pytest.mark.long
def test_a_trainer_warms_up_before_its_first_step(tiny_model):
    Path("shown.jsonl").write_text('{"prompt": "1+1=", "completion": "2"}')
    own = {"warmup": {"data": "shown.jsonl", "steps": 2}}
    trainer = make_trainer(tiny_model, settings={"cohort": own, "loss_type": "vespo"})
    assert trainer.train().global_step == 4
    assert [line["step"] for line in trainer.run.metrics] == [-2, -1, 1, 2, 3, 4]
    assert [log["vespo/phi_seq_mean"] for log in trainer.state.log_history[:4]] == [1] * 4


@pytest.mark.long
@pytest.mark.parametrize("last", [-1, 0])
def test_a_trainer_resumes_in_its_warm_up_or_at_its_end(tiny_model, last):
    Path("shown.jsonl").write_text('{"prompt": "1+1=", "completion": "2"}')
    own = {"warmup": {"data": "shown.jsonl", "steps": 2}, "checkpoint": {"every": 1, "keep": "all"}}
    calm, again = (make_trainer(tiny_model, name, {"cohort": own}) for name in ("calm", "out"))
    calm.train()
    shutil.copytree(f"calm/checkpoints/step_{last}", f"out/checkpoints/step_{last}")
    assert again.train(resume_from_checkpoint=True).global_step == 4
    assert_same_weights(again.model, calm.model)


@pytest.mark.long
def test_what_a_callback_changes_in_a_reward_outlasts_evaluations_and_is_saved(tiny_model):
    class Reward(TrainerCallback):
        level = 0

        def __call__(self, completions, **_):
            return [self.level] * len(completions)

        def on_step_end(self, *_, **__):
            self.level += 1

        def state_dict(self):
            return self.level

        def load_state_dict(self, level):
            self.level = level

    for updates in 2, 4:
        reward, settings = (
            Reward(),
            {"max_steps": updates, "eval_strategy": "steps", "eval_steps": 1},
        )
        more = {"reward_funcs": reward, "callbacks": [reward], "eval_dataset": ROWS}
        trainer = make_trainer(tiny_model, "out", settings, **more)
        trainer.train(resume_from_checkpoint=updates == 4)
    assert [line["reward"] for line in trainer.run.metrics] == [0, 1, 2, 3]


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_trainers_adapter_on_experts_is_the_one_that_samples(family):
    model = make_family(Path("model").absolute(), family)
    more = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    settings = {"learning_rate": 0.01, "bf16": False}
    trainers = []
    for updates in 2, 3:
        lora = LoraConfig(r=2, target_modules="all-linear", **more if family == "gpt_oss" else {})
        trainers.append(
            make_trainer(model, "out", settings | {"max_steps": updates}, peft_config=lora)
        )
        trainers[-1].train(resume_from_checkpoint=updates == 3)
        trainers[-1].save_model(f"after-{updates}")
    trained = PeftModel.from_pretrained(families.load(model), "after-2")
    assert_logprobs(trained, of_step(trainers[1].run.samples, 3))
