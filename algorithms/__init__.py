"""The evidence for each algorithm. Nothing here ships in the wheel."""
