# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1:
  total_timesteps: 5e4
  num_envs: 8
  num_steps: 64
  update_epochs: 8
  lr: 3e-3
  gae_lambda: 0.9
  ent_coef: 0
  normalize_reward: true

Acrobot-v1:
  total_timesteps: 1e6
  num_envs: 32
  num_steps: 64
  lr: 1e-2
  gae_lambda: 0.9
  ent_coef: 0
  hidden_sizes: [32, 32]
  normalize_obs: true
  normalize_reward: true

MountainCar-v0:
  total_timesteps: 1e6
  num_envs: 16
  num_steps: 16
  lr: 1.5e-3
  gae_lambda: 0.98
  ent_coef: 0
  normalize_obs: true
  normalize_reward: true

Pendulum-v1:
  total_timesteps: 1e5
  num_envs: 8
  num_steps: 64
  update_epochs: 10
  lr: 3e-3
  gamma: 0.97
  gae_lambda: 0.8
  clip_value: false
  squash: true
  state_dependent_std: true
  activation: relu
  hidden_sizes: [64, 64]
  normalize_obs: true
  normalize_reward: true

Breakout-MinAtar: &minatar  # PureJaxRL's settings
  total_timesteps: 1e7
  num_envs: 64
  num_minibatches: 8
  lr: 5e-3
  activation: relu

SpaceInvaders-MinAtar: *minatar

Freeway-MinAtar: *minatar

Asterix-MinAtar:
  total_timesteps: 1e7
  num_envs: 64
  num_steps: 32
  update_epochs: 2
  lr: 2e-3
  gae_lambda: 0.7  # near 1, it learns several times slower
  activation: relu
  network: conv
  hidden_sizes: [64]

navix/Navix-DoorKey-5x5-v0:
  total_timesteps: 1e6
  num_envs: 16
  update_epochs: 2
  num_minibatches: 8
  lr: 1.5e-3
  ent_coef: 0.07  # with less, it settles for some of the layouts
  normalize_obs: true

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
  eval_greedy: false  # a greedy policy stalls, and earns about half as much

jumanji/Snake-v1:
  total_timesteps: 1e6
  num_envs: 64
  num_steps: 32
  update_epochs: 2
  num_minibatches: 8
  lr: 2e-3
  gamma: 0.95
  activation: relu
  normalize_obs: true  # it observes a step count that reaches 4,000
  eval_greedy: false  # a greedy policy stalls, and earns about two thirds as much

gymnasium/LunarLander-v3:
  total_timesteps: 1e6
  num_envs: 16
  num_steps: 256
  update_epochs: 8
  num_minibatches: 16
  lr: 1e-3
  gamma: 0.999
  gae_lambda: 0.98
  normalize_obs: true
  normalize_reward: true

gymnasium/Hopper-v5:
  total_timesteps: 1e6
  num_envs: 8
  num_steps: 256
  update_epochs: 10
  num_minibatches: 32
  lr: 3e-4
  ent_coef: 0
  hidden_sizes: [64, 64]
  normalize_obs: true
  normalize_reward: true

jaxmarl/overcooked:
  total_timesteps: 6e5
  num_envs: 32
  num_steps: 64
  update_epochs: 2
  lr: 2e-3
  gae_lambda: 0.9
  reward_scale: 0.1
  clip_value: false
  ent_coef: 0.02
  activation: relu
  anneal: {env_params.reward_shaping: 0}

jaxmarl/MPE_simple_spread_v3:
  total_timesteps: 4e6
  num_envs: 64
  num_steps: 26
  update_epochs: 2
  num_minibatches: 8
  lr: 4e-3
  gamma: 0.9
  gae_lambda: 0.6
  clip_value: false
  ent_coef: 0.02
  activation: relu
  normalize_obs: true
  normalize_reward: true

jaxmarl/HeuristicEnemySMAX:  # tuned on the map 3m
  total_timesteps: 1.5e6
  num_envs: 64
  num_steps: 64
  update_epochs: 3
  lr: 3e-3
  gae_lambda: 0.9
  clip_value: false
  ent_coef: 0.015
  activation: relu
  layer_norm: true
  normalize_obs: true
  anneal: {ent_coef: 0.002}
