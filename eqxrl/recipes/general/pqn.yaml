# An env gets each entry that applies to it, and later ones win.

any env:
  total_timesteps: 5e5
  num_envs: 32
  num_steps: 32
  num_minibatches: 8
  lr: 3e-3
  q_lambda: 0.72
  epsilon_finish: 0.05
  epsilon_anneal_fraction: 0.1
  hidden_sizes: [64, 64]
  reward_scale: 1
  normalize_obs: true
  normalize_reward: true

image:  # in so few steps, dense layers learn a small one faster than a convolution does
  scale_images: true
  epsilon_anneal_fraction: 0.7

large image:
  network: nature
  hidden_sizes: [512]
  update_epochs: 2
  epsilon_anneal_fraction: 0.1
  lr: 2.5e-4

only large images of bytes:
  normalize_obs: false  # the network divides them by 255
