# A learning rate as small as RL uses on large models.
extends: orders.yaml
steps: 40
optimizer:
  learning_rate: 5.0e-6
