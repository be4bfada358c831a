any env:
  total_timesteps: 2e5
  num_envs: 8
  buffer_size: 1e5
  batch_size: 64
  learning_starts: 2000
  training_interval: 4
  target_update_interval: 200
  epsilon_anneal_time: 2e4
  double: true
  dueling: true
  n_step: 3
  lr_schedule: linear
  hidden_sizes: [64, 64]
  activation: gelu
  normalize_obs: true
  normalize_reward: true
