"""Runs the real program on the null driver, which tests/null_driver/null_gpu.h describes."""

import json
import struct
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

import task
from runs import BUILD, PROGRAM, read_lines

DRIVER = BUILD / "null_driver/libcuda.so.1"


def put_on_null_driver(project):
    project.program = PROGRAM
    project.environment |= {"LD_PRELOAD": str(DRIVER), "NULL_DRIVER_LOG": "events.jsonl"}
    return project


def take_events(project):
    """What the driver has logged since the last call."""
    file = project.folder / "events.jsonl"
    events = read_lines(file)
    file.unlink()
    return events


def of_kind(events, kind, gpu=0):
    return [event for event in events if (event["event"], event["gpu"]) == (kind, gpu)]


def write_hollow_model(folder, workload, **changes):
    """Writes a workload's model and rows. Its weights are holes in a sparse file."""
    config = replace(workload, shape=workload.shape | changes).model_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    header, end = {}, 0
    for name, weight in model.named_parameters():
        offsets = [end, end := end + 2 * weight.numel()]
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    task.write_tokenizer(folder, config.vocab_size)
    task.write_rows(folder, workload.batch.prompt_tokens)
    settings = workload.settings() | {"model.path": folder, "data.train": folder / "rows.jsonl"}
    return [f"{key}={value}" for key, value in settings.items()]
