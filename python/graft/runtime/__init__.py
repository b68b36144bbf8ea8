"""Runs requests on the engine: prompt to token ids, submission, and token ids to text."""
