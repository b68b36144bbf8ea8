"""The engines of the Python API, where vLLM has them."""
