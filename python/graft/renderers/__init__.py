"""What lm-eval takes from vLLM's package of this name."""
