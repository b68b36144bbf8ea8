"""The routes for embeddings, classes and scores, shaped as vLLM's."""
