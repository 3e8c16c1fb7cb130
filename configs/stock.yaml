# A small model learns to pass one tool's result on to another.
steps: 8
model:
  path: ibm-granite/granite-4.0-350m
data:
  train: ../examples/stock.py:train_rows
  eval: ../examples/stock.py:held_out_rows
rewards:
  - function: ../examples/stock.py:correct
  - function: ../examples/stock.py:looked_up
rollout:
  tools: [../examples/stock.py:order, ../examples/stock.py:stock]
  max_turns: 3
  prompts_per_step: 4
  num_generations: 8
  max_completion_length: 128
optimizer:
  learning_rate: 1.0e-6
eval:
  max_rows: 48
