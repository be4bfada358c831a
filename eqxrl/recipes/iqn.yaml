# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1:
  total_timesteps: 5e4
  buffer_size: 5e4
  learning_starts: 1000
  batch_size: 64
  target_update_interval: 200
  double: true
  dueling: true
  n_step: 10
  lr_schedule: linear
  hidden_sizes: [64, 64]
  normalize_obs: true
  epsilon_anneal_time: 1e4
  epsilon_finish: 0.2
  num_quantiles: 8
  lr: 5e-3
