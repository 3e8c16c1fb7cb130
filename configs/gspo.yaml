# GSPO: one ratio for a whole completion. It moves little, so it is clipped tightly.
extends: gsm8k.yaml
grpo:
  loss_type: grpo
  importance_sampling_level: sequence
  epsilon: 3.0e-4
  epsilon_high: 4.0e-4
  minibatches: 4
