# The warm-up's task on few rows, so that a run meets each of them about five times.
extends: ../warmup.yaml
steps: 40
data:
  train: {path: ../../examples/lookup.py:rows, split: "[:64]"}
eval:
  every: 20
checkpoint:
  every: 0
log:
  to: []
