"""The adapter for gymnax, old and new, and for any env with its methods."""
