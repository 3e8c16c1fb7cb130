# Dr. GRPO: neither a completion's length nor its group's deviation scales its gradient.
extends: gsm8k.yaml
grpo:
  loss_type: dr_grpo
  scale_rewards: none
