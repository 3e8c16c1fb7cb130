# A model of 3B parameters learns to answer a question rather than list options, in under 6 GiB of a CPU's memory.
steps: 8
model:
  path: HuggingFaceTB/SmolLM3-3B
  quantization: nf4
  lora: {rank: 8, alpha: 16}
data:
  train: ../examples/lookup.py:rows
  eval: ../examples/lookup.py:rows
eval:
  max_rows: 32
rewards:
  - function: ../examples/lookup.py:names_the_city
reward_workers: 1
rollout:
  prompts_per_step: 4
  num_generations: 8
  max_completion_length: 5
learner:
  micro_batch_tokens: 160
optimizer:
  learning_rate: 4.0e-4
