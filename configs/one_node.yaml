# Eight GPUs of 80 GB: four hold the learner's shards, and four sample the next batch meanwhile.
extends: one_gpu.yaml
model:
  path: Qwen/Qwen2.5-7B-Instruct
rollout:
  prompts_per_step: 128
  max_completion_length: 1024
  workers: 4
  max_staleness: 1
  memory_fraction: 0.8
learner:
  ranks: 4
  micro_batch_tokens: 4096
