any env:
  total_timesteps: 5e5
  num_envs: 32
  num_steps: 32
  num_minibatches: 8
  hidden_sizes: [64, 64]
  reward_scale: 1
  normalize_obs: true
  normalize_reward: true
