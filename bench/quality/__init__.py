"""Measures how far graft's answers are from those of a reference."""
