"""Filling new arrays: with one number, with a ramp, or with random numbers."""
