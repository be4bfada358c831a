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
  num_atoms: 21
  v_min: 0
  v_max: 110
  lr: 6e-3
