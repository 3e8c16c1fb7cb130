# A chat model learns to give the city that a sentence names, and nothing else.
# `cohort init . --examples` adds the manual, where docs/config.md has every key.
steps: 25
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id, or a folder
data:
  train: train.csv      # a column `prompt`, and any that the rewards ask for
  eval: eval.csv        # scored before the first step and after the last
  chat: true            # each prompt is a user's turn
  system_prompt: Give only the answer.
rewards:                # the reward is their weighted sum
  - function: rewards.py:exact
  - function: rewards.py:part_marks
rollout:
  prompts_per_step: 4
  num_generations: 8    # completions of each prompt, which are compared with each other
  max_completion_length: 16
optimizer:
  learning_rate: 2.0e-5   # for a few steps of a small model; long runs take about 1e-6
