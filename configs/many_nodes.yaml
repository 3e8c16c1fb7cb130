# Four machines of eight GPUs: two hold a replica of the learner each, and two sample.
#   sbatch --nodes=4 --gpus-per-node=8 --exclusive scripts/slurm.sbatch configs/many_nodes.yaml
extends: one_node.yaml
rollout:
  prompts_per_step: 512
  workers: 16
learner:
  ranks: 16
  shard_size: 8
  micro_batch_tokens: 8192
