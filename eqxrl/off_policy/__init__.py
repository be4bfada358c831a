"""What agents that learn from replay have in common."""
