"""Checks and times the CUDA backend, on the simulator or on a card."""
