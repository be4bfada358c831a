# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1:
  total_timesteps: 5e4
  num_envs: 10
  buffer_size: 5e4
  batch_size: 64
  learning_starts: 1000
  training_interval: 10
  n_step: 10
  tau: 0.05
  lr: 6e-3
  lr_schedule: linear
  target_entropy: 0.6
  hidden_sizes: [64, 64]
  normalize_obs: true
