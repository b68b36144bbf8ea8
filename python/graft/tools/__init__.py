"""What the commands as-vllm, chat and run-batch are made of."""
