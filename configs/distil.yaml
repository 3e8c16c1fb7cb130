# A small model learns from a larger one's log-probs, with no reward.
steps: 12
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: ../examples/orders.py:rows
  chat: true
rollout:
  prompts_per_step: 4
  num_generations: 4
  max_completion_length: 32
optimizer:
  learning_rate: 2.0e-5
