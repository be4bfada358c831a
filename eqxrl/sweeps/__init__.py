"""From grids, lists and distributions to configs, and from their results to a ranking."""
