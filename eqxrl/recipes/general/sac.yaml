any env:
  total_timesteps: 1e5
  num_envs: 2
  batch_size: 128
  learning_starts: 2000
  n_step: 3
  policy_delay: 2
  lr_schedule: linear
  hidden_sizes: [64, 64]
  layer_norm: true
  normalize_obs: true
  normalize_reward: true
