"""vLLM's older import path for get_tokenizer."""
