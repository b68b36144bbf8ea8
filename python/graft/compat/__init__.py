"""Import paths that exist only for compatibility. Every module here is a re-export.

This folder is on graft's `__path__`, so compat/lora/request.py is imported as `graft.lora.request`.
The paths are vLLM's, except `cli`, `engine_args` and `llm`, which version 0.1.0 of graft had.
"""
