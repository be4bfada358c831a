"""An adapter for each suite of envs."""
