# A base model never writes the answer's tags by itself, so GRPO alone gets no gradient. A few
# supervised steps teach it the tags, and GRPO then teaches it the task.
steps: 60
model:
  path: HuggingFaceTB/SmolLM2-135M
warmup:
  data: ../examples/lookup.py:demonstrations
  steps: 5
  learning_rate: 1.0e-4
data:
  train: ../examples/lookup.py:rows
  eval: ../examples/lookup.py:rows
eval:
  max_rows: 200
rewards:
  - function: ../examples/lookup.py:exact
rollout:
  prompts_per_step: 8
  num_generations: 8
  max_completion_length: 12
optimizer:
  learning_rate: 2.0e-5
