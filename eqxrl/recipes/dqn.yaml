# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1: &classic
  total_timesteps: 1e5
  buffer_size: 1e5
  learning_starts: 1000
  epsilon_anneal_time: 2e4
  double: true
  dueling: true
  n_step: 10
  lr: 1.5e-3
  anneal_lr: true
  epsilon_finish: 0.25
  hidden_sizes: [64, 64]
  normalize_obs: true

Acrobot-v1:
  <<: *classic
  total_timesteps: 2e5
  batch_size: 64
  epsilon_anneal_time: 3e4
  epsilon_finish: 0.05
  training_interval: 5
  target_update_interval: 200
  n_step: 3
  lr: 5e-3
  activation: gelu  # with relu, it settles for a slower swing

MountainCar-v0:
  <<: *classic
  total_timesteps: 3e5
  buffer_size: 5e4
  batch_size: 32
  # Random steps do not reach the goal. Acting greedily on values that are still too high does.
  epsilon_anneal_time: 2e3
  epsilon_finish: 0.05
  dueling: false
  n_step: 1
  activation: gelu
  training_interval: 5
  target_update_interval: 100
  lr: 4e-3
