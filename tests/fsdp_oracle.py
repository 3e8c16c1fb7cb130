"""One rank of PyTorch's own hybrid FSDP, on a 2 x 2 mesh, replaying a run's batches.

Usage: fsdp_oracle.py RANK MODEL RUN MEETING_FILE. It prints each step's loss and gradient norm.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM


def main(rank, model_folder, run, meeting_file):
    rank = int(rank)
    dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)

    samples = list(map(json.loads, Path(run, "samples.jsonl").read_text().split("\n")[:-1]))
    for step in range(1, samples[-1]["step"] + 1):
        batch = [sample for sample in samples if sample["step"] == step]
        tokens = sum(len(sample["completion_ids"]) for sample in batch)
        total = torch.zeros(())
        for sample in batch[rank::4]:
            prompt, completion = sample["prompt_ids"], sample["completion_ids"]
            logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            logprobs = logits.log_softmax(-1)[range(len(completion)), completion]
            loss = -sample["advantage"] * (logprobs - logprobs.detach()).exp().sum() / tokens
            (4 * loss).backward()  # FSDP takes the mean over the ranks
            total += loss.detach()
        dist.all_reduce(total)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": total.item(), "grad_norm": norm.item()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
