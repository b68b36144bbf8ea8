"""The engine's arguments, which are both keyword arguments and command-line flags."""
