# The quickstart's task, through an agent that is written with the openai package.
steps: 12
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../examples/orders.py:rows
rollout:
  agent: ../examples/agent.py:clerk
  prompts_per_step: 4
  num_generations: 8
  max_completion_length: 96
optimizer:
  learning_rate: 2.0e-5
