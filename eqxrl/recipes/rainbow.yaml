# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1:
  total_timesteps: 5e4
  buffer_size: 5e4
  learning_starts: 1000
  batch_size: 64
  target_update_interval: 200
  n_step: 10
  lr_schedule: linear
  hidden_sizes: [64, 64]
  normalize_obs: true
  epsilon_anneal_time: 1e4  # these two are C51's, for noisy=false
  epsilon_finish: 0.2
  num_atoms: 21
  v_min: 0
  v_max: 110
  lr: 6e-3

Breakout-MinAtar:
  total_timesteps: 2e6
  num_envs: 32
  buffer_size: 1e5
  batch_size: 64
  training_interval: 32
  target_update_interval: 4000
  n_step: 5
  lr_schedule: linear
  network: conv
  hidden_sizes: [128]
  num_atoms: 21
  v_min: 0
  v_max: 20
  lr: 4e-3
