# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

Pendulum-v1:
  total_timesteps: 1e4
  batch_size: 64
  learning_starts: 500
  policy_delay: 1
  lr: 3e-3
  lr_schedule: linear
  gamma: 0.98
  hidden_sizes: [64, 64]
  critic_hidden_sizes: [64, 64]
