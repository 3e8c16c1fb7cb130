# DAPO: a higher upper clip, zero-variance groups replaced, and a soft penalty on length.
extends: gsm8k.yaml
rewards:
  - function: ../examples/gsm8k.py:correct
    timeout_s: 60
  - function: cohort.penalties:soft_length
    kwargs: {tokens: 48}
grpo:
  loss_type: dapo
  epsilon_high: 0.28
  dynamic_sampling: 4
  minibatches: 2
