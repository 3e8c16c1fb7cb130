# A random model of 84,000 weights learns to repeat a letter. tiny.py makes it; set model.path.
steps: 300
data:
  train: tiny.py:rows
rewards:
  - function: tiny.py:repeats
reward_workers: 1
rollout:
  prompts_per_step: 8
  max_completion_length: 6
optimizer:
  learning_rate: 1.0e-3
checkpoint:
  every: 0
log:
  to: []
