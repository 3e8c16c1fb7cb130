# A small chat model learns to find a number in three guesses.
steps: 20
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
rollout:
  environment: ../examples/guess.py:GuessingGame
  max_turns: 3
  prompts_per_step: 4
  num_generations: 8
  max_completion_length: 64
optimizer:
  learning_rate: 1.0e-5
