"""What hindsight replay and demonstrations gain, and what they cost."""
