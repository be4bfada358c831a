# docs/results.md gives what each of these scores.

# PureJaxRL's settings for MiniGrid.
navix/Navix-DoorKey-5x5-v0:
  total_timesteps: 1e6
  num_envs: 16
  update_epochs: 1
  num_minibatches: 8

brax/inverted_pendulum: &physics
  total_timesteps: 2e5
  num_envs: 32
  num_steps: 64
  num_minibatches: 8
  lr: 1e-3
  ent_coef: 0
  hidden_sizes: [64, 64]
  normalize_obs: true
  normalize_reward: true

playground/CartpoleBalance:
  <<: *physics
  total_timesteps: 5e5

craftax/Craftax-Classic-Symbolic-v1:
  total_timesteps: 5e5
  num_envs: 64
  num_steps: 32
  update_epochs: 2
  num_minibatches: 8
  lr: 2e-3
  gae_lambda: 0.8
