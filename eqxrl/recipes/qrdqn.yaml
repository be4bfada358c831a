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
  num_quantiles: 10
  lr: 6e-3

Acrobot-v1: &swinging
  total_timesteps: 1e5
  buffer_size: 1e5
  learning_starts: 1000
  batch_size: 64
  training_interval: 2
  target_update_interval: 100
  double: true
  dueling: true
  n_step: 5
  reward_scale: 0.1
  lr_schedule: linear
  hidden_sizes: [64, 64]
  activation: gelu
  normalize_obs: true
  epsilon_anneal_time: 5e3
  num_quantiles: 5
  epsilon_finish: 0.02
  lr: 1e-2

MountainCar-v0:
  <<: *swinging
  total_timesteps: 1.2e5
  buffer_size: 5e4
  batch_size: 32
  dueling: false
  n_step: 2
  reward_scale: 1
  epsilon_anneal_time: 2e3
  lr: 4e-3
  epsilon_finish: 0.05
