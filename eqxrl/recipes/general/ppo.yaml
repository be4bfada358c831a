any env:
  total_timesteps: 1e6
  num_envs: 32
  num_steps: 64
  num_minibatches: 8
  lr: 2e-3
  gae_lambda: 0.9
  clip_value: false
  hidden_sizes: [64, 64]
  normalize_obs: true
  normalize_reward: true

bounded actions:
  squash: true

python env:  # steps cost more than updates
  total_timesteps: 5e5
  num_envs: 16
  num_steps: 128
  update_epochs: 10
