"""An adapter for each suite of envs that is an extra."""
