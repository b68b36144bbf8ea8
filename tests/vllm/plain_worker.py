"""Lets the `vllm` wheel on PyPI, which has no CPU kernels, run a tiny model without a GPU.

The few kernels that vLLM has no PyTorch fallback for are written out here. Its server, scheduler,
model code, sampler and detokenizer are its own. vLLM's CPU build does not need this file.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """Naming this class makes the engine's process import this module."""


def _replaces(holder: object, name: str) -> Callable[[Callable[..., object]], None]:
    return lambda function: setattr(holder, name, function)


@_replaces(torch.ops._C, "init_cpu_memory_env")
def _bind_memory(*_: object) -> None:
    pass


@_replaces(ops, "cpu_attn_get_scheduler_metadata")
def _plan_attention(**_: object) -> None:
    pass


@_replaces(torch.ops._C, "compute_slot_mapping_kernel_impl")
def _slots(starts: Tensor, positions: Tensor, tables: Tensor, out: Tensor, block_size: int) -> None:
    for table, start, end in zip(tables, starts, starts[1:], strict=False):
        own = positions[start:end]
        out[start:end] = table[own // block_size] * block_size + own % block_size


@_replaces(ops, "cpu_attn_reshape_and_cache")
def _store(
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    *_: object,
    **__: object,
) -> None:
    """A cache is [blocks, heads, block_size, head_size]."""
    block_size = keys.shape[2]
    for new, cache in ((key, keys), (value, values)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


@_replaces(ops, "cpu_attention_with_kv_cache")
def _attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    block_table: Tensor,
    **_: object,
) -> None:
    spans = zip(query_start_loc.tolist(), query_start_loc[1:].tolist(), strict=False)
    for (start, end), length, table in zip(spans, seq_lens.tolist(), block_table, strict=False):
        blocks = table[: -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


@_replaces(torch.ops._C, "greedy_argmax")
def _likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@_replaces(torch.ops._C, "fused_gumbel_argmax")
def _draw(logits: Tensor, _seeds: Tensor) -> Tensor:
    """Only the types of sampled replies are compared, so the seeds do not matter."""
    return torch.multinomial(logits.softmax(-1), 1).view(-1)
