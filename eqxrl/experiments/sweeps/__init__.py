"""From grids, lists and distributions to configs, and from configs to agents."""
