# docs/results.md gives what each of these scores, on other seeds than it was tuned on.

CartPole-v1:
  total_timesteps: 3e5
  hidden_sizes: [64, 64]
  lr: 7e-4
