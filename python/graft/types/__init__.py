"""The request and output classes of the Python API, which mirror those of vLLM."""
