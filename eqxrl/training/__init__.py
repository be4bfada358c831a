"""The pure driver: it owns time and randomness, and knows no algorithm."""
