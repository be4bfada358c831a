# An env gets each entry that applies to it, and later ones win.

any env:
  total_timesteps: 2e5
  num_envs: 8
  buffer_size: 1e5
  batch_size: 64
  learning_starts: 2000
  training_interval: 4
  target_update_interval: 200
  epsilon_anneal_time: 1e4
  epsilon_finish: 0.03
  double: true
  dueling: true
  n_step: 3
  lr: 4e-3
  lr_schedule: linear
  hidden_sizes: [64, 64]
  activation: gelu
  normalize_obs: true
  normalize_reward: true

image:  # in so few steps, dense layers learn a small one faster than a convolution does
  scale_images: true
  hidden_sizes: [120, 84]
  activation: relu
  buffer_size: 2e4
  batch_size: 128
  training_interval: 8
  target_update_interval: 500
  epsilon_anneal_time: 1e5
  epsilon_finish: 0.05
  lr: 1e-3

large image:
  network: nature
  hidden_sizes: [512]
  buffer_size: 1e5
  target_update_interval: 1000
  batch_size: 32
  lr: 1e-4

large image of floats:
  buffer_size: 1e4  # each takes four times the room of bytes, and is stored twice

only large images of bytes:
  normalize_obs: false  # the network divides them by 255
