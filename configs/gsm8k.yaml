# Grade-school maths, checked by math-verify. GSM8K is OpenAI's, under the MIT licence.
# With the files at hand: data.train=train.jsonl data.eval=test.jsonl
steps: 200
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct   # it runs anywhere, but solves few; try Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: openai/gsm8k, name: main, split: train}
  eval: {path: openai/gsm8k, name: main, split: test}
  map: ../examples/gsm8k.py:to_prompt
rewards:
  - function: ../examples/gsm8k.py:correct
    timeout_s: 60
rollout:
  prompts_per_step: 8
  num_generations: 8
  max_completion_length: 256
optimizer:
  learning_rate: 3.0e-6
eval:
  every: 50
  max_rows: 200
