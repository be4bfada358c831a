# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1:
  total_timesteps: 3e5
  hidden_sizes: [64, 64]
  lr: 7e-4

Freeway-MinAtar:
  total_timesteps: 1e7
  num_envs: 128
  num_steps: 32
  update_epochs: 2
  num_minibatches: 32
  lr: 1e-3
  q_lambda: 0.65
  epsilon_finish: 0.05
  epsilon_anneal_fraction: 0.1
  reward_scale: 1
  hidden_sizes: [64, 64]

Asterix-MinAtar:
  total_timesteps: 1e7
  num_envs: 128
  num_steps: 32
  update_epochs: 2
  num_minibatches: 32
  lr: 1e-3
  q_lambda: 0.65
  epsilon_finish: 0.05
  epsilon_anneal_fraction: 0.1
  reward_scale: 1
  network: conv
  hidden_sizes: [128]

jaxmarl/MPE_simple_spread_v3:  # tuned with mixer=vdn
  total_timesteps: 2e6
  num_envs: 64
  num_steps: 16
  update_epochs: 1
  num_minibatches: 8
  lr: 3e-3
  gamma: 0.85
  q_lambda: 0.3
  epsilon_finish: 0.1
  epsilon_anneal_fraction: 0.1
  reward_scale: 0.3
  max_grad_norm: 1
  hidden_sizes: [64, 64]
  normalize_obs: true
