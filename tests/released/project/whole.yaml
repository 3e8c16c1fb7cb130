# A hub id, a module and a made-up place for the rows keep the runs free of any machine's paths.
steps: 3
model.path: tests/tiny
data.train: /project/rows.jsonl
rewards:
  - function: task:spread
reward_workers: 1
rollout:
  prompts_per_step: 2
  num_generations: 3
  max_completion_length: 4
  workers: 1
  max_staleness: 1
grpo.beta: 0.1
optimizer.learning_rate: 1.0e-3
learner.ranks: 2
checkpoint.every: 2
log: {samples: all, to: []}
