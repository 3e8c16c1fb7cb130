# A small chat model learns to turn "Send Ana 12 mugs." into one line of JSON.
steps: 30
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../examples/orders.py:rows
  chat: true
rewards:
  - function: ../examples/orders.py:exact
  - function: ../examples/orders.py:part_marks
rollout:
  prompts_per_step: 4
  num_generations: 8
  max_completion_length: 32
optimizer:
  learning_rate: 2.0e-5
