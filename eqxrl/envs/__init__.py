"""The env interface, its spaces, and an adapter per suite."""
