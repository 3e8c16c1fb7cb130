# The quickstart, training only a LoRA adapter. Its few weights take a higher learning rate.
extends: quickstart.yaml
model:
  lora: {rank: 16, alpha: 32}
optimizer:
  learning_rate: 2.0e-4
