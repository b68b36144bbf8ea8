"""The OpenAI-compatible ones."""
