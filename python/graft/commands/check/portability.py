"""Configs that graft reads one way, and that another server may read another way."""

import json
from collections.abc import Iterator

from graft import _core
from graft.base.files import Json
from graft.commands.check.findings import Finding

_TIE = "tie_word_embeddings"


def portability_findings(facts: _core.CheckpointFacts) -> Iterator[Finding]:
    root: Json = json.loads(facts.config_json)
    nested = next((key for key in ("text_config", "llm_config") if _child(root, key)), None)
    decoder = _child(root, nested) if nested else root
    if facts.stored_head:
        yield from _head_tying(facts, root, nested)

    quantization = _child(root, "quantization_config")
    has_blocks = any("blocks of" in group.format for group in facts.formats)
    is_unstated = not quantization.get("weight_block_size")
    if quantization.get("quant_method") == "fp8" and has_blocks and is_unstated:
        yield Finding(
            "servers-differ",
            "quantization_config.weight_block_size",
            "The FP8 scales are by block, but config.json gives no block size. vLLM then expects "
            'one scale for each tensor. Add "weight_block_size": [128, 128].',
        )
    rope = _child(decoder, "rope_scaling") or _child(decoder, "rope_parameters")
    if rope.get("rope_type", rope.get("type")) == "dynamic" and rope.get("factor", 1) != 1:
        yield Finding(
            "servers-differ",
            "rope_scaling" if _child(decoder, "rope_scaling") else "rope_parameters",
            "RoPE is 'dynamic'. graft and transformers leave it unscaled within the trained "
            "length, while vLLM scales it at every length, so their answers differ. Remove the "
            "scaling unless you need longer prompts.",
        )


def _head_tying(facts: _core.CheckpointFacts, root: Json, nested: str | None) -> Iterator[Finding]:
    flags = {_TIE: root.get(_TIE)}
    if nested:
        flags[f"{nested}.{_TIE}"] = _child(root, nested).get(_TIE)
    # A multimodal config's top-level flag applies to text_config, but not to InternVL's llm_config.
    deciding = list(flags.values())[-1:] if nested == "llm_config" else list(flags.values())
    differs = facts.head_equals_embedding is False
    if all(flag is None for flag in deciding) and not facts.head_equals_embedding:
        key, state = list(flags)[-1], "omits"
    elif any(deciding) and differs:  # a head that was not compared is usually just a copy
        key, state = next(key for key, flag in reversed(flags.items()) if flag), "sets"
    else:
        return
    yield Finding(
        "head-tying",
        key,
        f"'{facts.stored_head}' is stored{' and differs from the embeddings' * differs}, but "
        f"config.json {state} {key}. graft uses the stored head; a server that ties it instead "
        f"talks nonsense. Set {' and '.join(flags)} to false.",
    )


def _child(config: Json, key: str) -> Json:
    value = config.get(key)
    return value if isinstance(value, dict) else {}
