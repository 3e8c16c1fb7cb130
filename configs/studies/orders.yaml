# The quickstart's task with half its batch, so that many runs fit in an hour.
extends: ../quickstart.yaml
steps: 20
rollout:
  prompts_per_step: 2
checkpoint:
  every: 0
log:
  to: []
