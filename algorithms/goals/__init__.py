"""What hindsight replay and demonstrations gain: `python -m algorithms.goals`."""
