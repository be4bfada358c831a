# An env gets each entry that applies to it, and later ones win.

any env:
  total_timesteps: 1e5
  num_envs: 2
  batch_size: 128
  learning_starts: 2000
  n_step: 3
  policy_delay: 2
  tau: 0.025
  lr: 3e-3
  lr_schedule: linear
  initial_temperature: 0.02
  hidden_sizes: [64, 64]
  layer_norm: true
  normalize_obs: true
  normalize_reward: true

discrete actions:
  target_entropy: 0.3

image:
  scale_images: true
  network: conv
  hidden_sizes: [64]
  buffer_size: 1e5
  lr: 1e-3

large image:
  network: nature
  hidden_sizes: [512]
  lr: 3e-4

large image of floats:
  buffer_size: 1e4  # each takes four times the room of bytes, and is stored twice

only large images of bytes:
  normalize_obs: false  # the network divides them by 255
