"""The in-process API: LLM and AsyncLLM."""
