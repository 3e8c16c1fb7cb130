# GSM8K on one GPU of 80 GB, which samples and learns in turns. See docs/gpus.md.
extends: gsm8k.yaml
device: cuda
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
rollout:
  prompts_per_step: 32
  max_completion_length: 512
