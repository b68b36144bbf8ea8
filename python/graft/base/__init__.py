"""Helpers that every layer may use: text files, environment variables and the heap."""
