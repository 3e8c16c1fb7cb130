extends: whole.yaml
model.lora.rank: 2
