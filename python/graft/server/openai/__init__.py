"""The routes that run the model, in OpenAI's format with vLLM's extensions."""
