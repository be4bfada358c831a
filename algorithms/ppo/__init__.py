"""The Flax/Linen reference for PPO."""
