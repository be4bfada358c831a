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
  epsilon_anneal_time: 3e4
  epsilon_finish: 0.01
  training_interval: 5
  target_update_interval: 200
  n_step: 3
  lr: 7e-3
  gamma: 0.995

MountainCar-v0:
  <<: *classic
  total_timesteps: 3e5
  epsilon_anneal_time: 3e4
  epsilon_finish: 0.05
  training_interval: 5
  target_update_interval: 200  # with slower syncs, some seeds never find the goal
  n_step: 3
  lr: 3.9e-3
