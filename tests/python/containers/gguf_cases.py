"""The GGUF fixtures, ways to rewrite them, and how far graft is from transformers on them."""

import gguf
import numpy as np
from gguf_patches import PATCHES, model_of
from support import ADAPTERS, MODELS, read_json, reference_cases

from graft import LLM, LoRARequest, SamplingParams

NAMES = sorted(path.name.removesuffix(".gguf.zst") for path in PATCHES.glob("*.gguf.zst"))
QUANTIZED = [name for name in NAMES if "+q" in name]
EXACT = 1e-3  # only the order of sums differs
SCORE = SamplingParams(max_tokens=1, prompt_logprobs=0)

# The tiny models give unusual values to some keys that the converter does not store.
_NOT_STORED = {
    "deepseek-v3": "rope_parameters",
    "gemma2": "query_pre_attn_scalar rope_parameters",
    "gemma3": "query_pre_attn_scalar layer_types",
    "gemma3-text": "query_pre_attn_scalar layer_types",
    "gpt-oss-mxfp4": "swiglu_limit",
    "gpt2": "n_inner",
    "granite-hybrid-dense": "position_embedding_type",
    "lfm2-moe": "routed_scaling_factor",
    "llama4-text": "attention_chunk_size attn_scale floor_scale",
    "mistral": "model_type sliding_window",
    "muse-glimmer": "post_norm_eps",
    "nemotron-h": "intermediate_size",
    "qwen2": "use_sliding_window sliding_window layer_types",
}


def options_for(name):
    folder = MODELS / model_of(name)
    config = read_json(folder / "config.json")
    config = config.get("text_config", config)
    keys = _NOT_STORED.get(model_of(name), "").split()
    return {"tokenizer": folder, "hf_overrides": {key: config[key] for key in keys}}


def cases_of(name):
    if (PATCHES / f"{name}.json").exists():  # its weights differ from the original's
        return read_json(PATCHES / f"{name}.json")["cases"]
    return reference_cases(model_of(name))


def errors_of(file, name, **options):
    """Each logprob's distance from transformers', for the base and every adapter in one batch."""
    cases = cases_of(name)
    llm = LLM(file, num_threads=1, **({"dtype": "float32"} | options_for(name) | options))
    outputs = llm.generate(
        [{"prompt_token_ids": case["prompt"]} for case in cases],
        SCORE,
        lora_request=[
            case["adapter"] and LoRARequest(case["adapter"], i + 1, ADAPTERS / case["adapter"])
            for i, case in enumerate(cases)
        ],
        use_tqdm=False,
    )
    errors = []
    for case, output in zip(cases, outputs, strict=True):
        scored = zip(output.prompt_logprobs[1:], case["prompt"][1:], strict=True)
        found = np.array([each[token].logprob for each, token in scored])
        errors.append(np.abs(found - case["prompt_logprobs"]))
    return np.concatenate(errors)


def rewrite(file, edit, **writer_options):
    """Writes `file` again with the gguf package, after edit(metadata, tensors) changed the dicts.

    Each tensor is a pair of its data and its type.
    """
    reader = gguf.GGUFReader(file)
    fields = [field for key, field in reader.fields.items() if not key.startswith("GGUF.")]
    metadata = {field.name: field.contents() for field in fields}
    tensors = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}
    edit(metadata, tensors)
    file.unlink()
    writer = gguf.GGUFWriter(file, metadata.pop("general.architecture"), **writer_options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def split(file, tensors_per_part):
    """The paths of the parts."""
    rewrite(file, lambda *_: None, split_max_tensors=tensors_per_part)
    return sorted(file.parent.glob("*-of-*.gguf"))
