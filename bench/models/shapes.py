"""Every model that `--shape` can name, but for Llama."""

from bench.models import deepseek, gpt_oss, hybrids, qwen

SHAPES = qwen.SHAPES | gpt_oss.SHAPES | deepseek.SHAPES | hybrids.SHAPES
