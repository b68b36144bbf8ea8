"""Writes models with random weights, to be timed."""
