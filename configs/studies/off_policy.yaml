# The worker runs ahead of the learner, as far as rollout.max_staleness lets it.
extends: orders.yaml
steps: 30
rollout:
  workers: 1
  max_staleness: 8
