"""The scores that docs/results.md publishes."""
