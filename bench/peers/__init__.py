"""Starts the other servers that graft is timed against."""
