# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1: &classic
  total_timesteps: 5e4
  buffer_size: 5e4
  batch_size: 64
  learning_starts: 1000
  training_interval: 5
  target_update_interval: 200
  epsilon_anneal_time: 1e4
  epsilon_finish: 0.25
  double: true
  dueling: true
  n_step: 10
  lr: 1.5e-3
  lr_schedule: linear
  hidden_sizes: [64, 64]
  normalize_obs: true

Acrobot-v1:
  <<: *classic
  total_timesteps: 1e5
  buffer_size: 1e5
  epsilon_finish: 0.02
  training_interval: 3
  target_update_interval: 100
  n_step: 5
  lr: 1e-2
  normalize_reward: true
  activation: gelu  # with relu, it settles for a slower swing

MountainCar-v0:
  total_timesteps: 3e5
  buffer_size: 5e4
  batch_size: 32
  learning_starts: 1000
  # Random steps do not reach the goal. Acting greedily on values that are still too high does.
  epsilon_anneal_time: 2e3
  epsilon_finish: 0.05
  double: true
  dueling: false
  n_step: 1
  hidden_sizes: [64, 64]
  normalize_obs: true
  anneal_lr: true
  activation: gelu
  training_interval: 5
  target_update_interval: 100
  lr: 4e-3
