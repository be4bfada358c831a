# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

Pendulum-v1:
  total_timesteps: 2e4
  batch_size: 64
  learning_starts: 1000
  training_interval: 2
  tau: 0.02
  lr: 3e-3
  lr_schedule: linear
  gamma: 0.98
  num_quantiles: 10
  dropped_quantiles: 1
  hidden_sizes: [64, 64]
