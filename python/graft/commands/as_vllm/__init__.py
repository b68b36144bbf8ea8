"""`graft as-vllm`: runs a vLLM program with its imports redirected to graft."""
