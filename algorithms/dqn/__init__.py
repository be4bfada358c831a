"""The Flax/Linen reference for DQN."""
