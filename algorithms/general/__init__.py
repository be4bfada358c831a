"""Tune the general recipes on some envs, and score them on others."""
