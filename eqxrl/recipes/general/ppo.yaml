# An env gets each entry that applies to it, and later ones win.

any env:
  total_timesteps: 1e6
  num_envs: 32
  num_steps: 64
  num_minibatches: 8
  lr: 3e-3
  gamma: 0.995
  gae_lambda: 0.92
  clip_value: false
  hidden_sizes: [64, 64]
  normalize_obs: true
  normalize_reward: true

python env:  # steps cost more than updates
  total_timesteps: 5e5
  num_envs: 16
  num_steps: 128
  update_epochs: 10
  lr: 1.5e-3

continuous actions:
  ent_coef: 0.003  # the entropy is summed over all dimensions

bounded actions:
  squash: true  # which makes their units irrelevant

image:
  scale_images: true
  network: conv
  hidden_sizes: [64]
  activation: relu
  layer_norm: true
  update_epochs: 4
  lr: 5e-3
  gamma: 0.99
  gae_lambda: 0.8

large image:
  network: nature
  hidden_sizes: [512]
  layer_norm: false
  lr: 2.5e-4
  gae_lambda: 0.95
  clip_eps: 0.1

only large images of bytes:
  normalize_obs: false  # the network divides them by 255
