# Others' settings, which eqxrl has not run in full.

atari/*:  # its authors' settings
  total_timesteps: 5e7
  num_envs: 128
  num_steps: 32
  update_epochs: 2
  num_minibatches: 32
  lr: 2.5e-4
  anneal_lr: false
  q_lambda: 0.65
  epsilon_finish: 0.001
  epsilon_anneal_fraction: 0.1
  reward_scale: 1
  network: nature
