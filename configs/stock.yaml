# A small model learns to call a tool twice, and to compare the results.
steps: 24
model:
  path: ibm-granite/granite-4.0-350m
data:
  train: ../examples/stock.py:train_rows
  eval: ../examples/stock.py:held_out_rows
rewards:
  - function: ../examples/stock.py:correct
rollout:
  tools: [../examples/stock.py:stock]
  max_turns: 3
  prompts_per_step: 8
  num_generations: 4
  max_completion_length: 128
optimizer:
  learning_rate: 3.0e-6
eval:
  every: 8
  max_rows: 48
