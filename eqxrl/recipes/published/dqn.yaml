# Others' settings, which eqxrl has not run in full.

atari/*:  # CleanRL's settings, with four envs for each update in place of one
  total_timesteps: 1e7
  num_envs: 4
  buffer_size: 1e6
  batch_size: 32
  learning_starts: 8e4
  training_interval: 4
  target_update_interval: 1000
  epsilon_finish: 0.01
  epsilon_anneal_time: 1e6
  lr: 1e-4
  network: nature
