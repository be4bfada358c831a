# Others' settings, which eqxrl has not run in full.

atari/*:  # CleanRL's settings
  total_timesteps: 1e7
  num_envs: 8
  clip_eps: 0.1
  network: nature

# MuJoCo Playground's settings for Brax's PPO. docs/robots.md says how they translate.

playground/CheetahRun: &control
  <<: &brax
    num_minibatches: 32
    lr: 1e-3
    anneal_lr: false
    clip_eps: 0.3
    clip_value: false
    max_grad_norm: inf
    normalize_obs: true
    squash: true
    state_dependent_std: true
    initial_std: 0.69
    activation: silu
    hidden_sizes: [32, 32, 32, 32]
    critic_hidden_sizes: [256, 256, 256, 256, 256]
  total_timesteps: 6e7
  num_envs: 2048
  num_steps: 480
  update_epochs: 16
  gamma: 0.995
  reward_scale: 10
playground/AcrobotSwingup*: &longer_control {<<: *control, total_timesteps: 1e8}
playground/SwimmerSwimmer6: *longer_control
playground/WalkerRun: *longer_control
playground/BallInCup: {<<: *control, gamma: 0.95}
playground/FingerSpin: {<<: *control, gamma: 0.95}
playground/Cartpole*: *control
playground/FingerTurn*: *control
playground/FishSwim: *control
playground/Hopper*: *control
playground/Humanoid*: *control
playground/PendulumSwingup: *control
playground/PointMass: *control
playground/Reacher*: *control
playground/Walker*: *control

playground/BarkourJoystick: &locomotion
  <<: *brax
  total_timesteps: 1e8
  num_envs: 8192
  num_steps: 20
  lr: 3e-4
  gamma: 0.97
  max_grad_norm: 1
  hidden_sizes: [128, 128, 128, 128]
playground/H1*: *locomotion
playground/Op3Joystick: *locomotion
playground/Spot*: *locomotion
playground/SpotFlatTerrainJoystick: {<<: *locomotion, critic_obs: state}
playground/Go1*stand: &wide
  <<: *locomotion
  hidden_sizes: [512, 256, 128]
  critic_hidden_sizes: [512, 256, 128]
playground/Go1Getup: {<<: *wide, total_timesteps: 5e7}
playground/Go1Joystick*: {<<: *wide, total_timesteps: 2e8}
playground/G1Joystick*: &humanoid {<<: *wide, total_timesteps: 2e8, clip_eps: 0.2, ent_coef: 0.005}
playground/T1Joystick*: *humanoid
playground/ApolloJoystick*: *humanoid
playground/BerkeleyHumanoid*: {<<: *humanoid, total_timesteps: 1.5e8}

playground/PandaPickCube: &arm
  <<: *brax
  total_timesteps: 2e7
  num_envs: 2048
  num_steps: 80
  update_epochs: 8
  gamma: 0.97
  ent_coef: 0.02
playground/PandaPickCubeOrientation: *arm
playground/PandaOpenCabinet: {<<: *arm, total_timesteps: 4e7}
playground/PandaPickCubeCartesian:
  <<: *arm
  total_timesteps: 5e6
  num_envs: 1024
  num_steps: 20
  num_minibatches: 8
  lr: 5e-4
  ent_coef: 0.0075
  reward_scale: 0.1
  max_grad_norm: 1
  hidden_sizes: [256, 256]
playground/PandaRobotiqPushCube:
  <<: *arm
  total_timesteps: 4.5e8  # Brax counts each of an action's four repeats
  num_envs: 8192
  num_steps: 200
  lr: 6e-4
  gamma: 0.994
  ent_coef: 0.01
  hidden_sizes: [64, 64, 64, 64]
playground/AlohaHandOver:
  <<: *arm
  total_timesteps: 1e8
  num_steps: 120
  max_grad_norm: 1
  hidden_sizes: [256, 256, 256]
playground/AlohaSinglePegInsertion:
  <<: *arm
  total_timesteps: 7.5e7  # Brax counts both of an action's repeats
  num_envs: 1024
  num_steps: 640
  lr: 3e-4
  ent_coef: 0.01
  hidden_sizes: [256, 256, 256, 256]
playground/LeapCubeRotateZAxis: &hand {<<: *wide, num_steps: 40, max_grad_norm: inf}
playground/LeapCubeReorient: {<<: *hand, total_timesteps: 2e8, gamma: 0.99}
playground/AeroCubeRotateZAxis: {<<: *hand, total_timesteps: 3e8}
