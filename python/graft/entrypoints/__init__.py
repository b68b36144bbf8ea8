"""Modules that scripts written for vLLM run with `python -m`."""
