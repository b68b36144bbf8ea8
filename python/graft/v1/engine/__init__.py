"""vLLM's newer import paths."""
