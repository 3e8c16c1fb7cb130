# SmolVLM learns to count the circles in pictures.
steps: 40
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: ../examples/shapes.py:rows
  eval: ../examples/shapes.py:rows
  processor_kwargs: {do_image_splitting: false}  # 64 tokens for a picture, in place of 1,088
eval:
  max_rows: 64
rewards:
  - function: ../examples/shapes.py:counted
rollout:
  prompts_per_step: 4
  num_generations: 16
  max_completion_length: 6
optimizer:
  learning_rate: 4.0e-6
  schedule: linear
