#pragma once

#include <string>
#include <string_view>
#include <vector>

// A module's name varies with the model class that saved it and with the version of transformers.
// These functions convert between the spellings.

namespace graft {

// Whether torch.compile, DDP, FSDP or gradient checkpointing adds this word to a path.
bool is_torch_wrapper(std::string_view word);

// A stored tensor name without torch's wrapper words, PEFT's prefix, or the extra "language_model."
// with which transformers up to 5.5.3 saved Qwen3.5. A LayerNorm's gamma and beta become its weight
// and bias.
std::string plain_name(std::string_view stored);

// A key that is the same for all spellings of a module's name and unique to that module, such as
// "layers.0.mlp" in the decoder or "vision_tower.encoder.layers.0.mlp" in a tower.
std::string common_name(std::string_view name);

// `name` itself, then the same module's name under each other model class's prefix.
std::vector<std::string> spellings_of(std::string_view name);

// What Mixtral calls an expert's gate_proj, down_proj or up_proj: w1, w2 or w3.
std::string_view numbered_projection(std::string_view projection);

// The name of the module that holds this one, and the rest: "a.b" and "c" for "a.b.c".
std::string_view parent_of(std::string_view name);
std::string_view leaf_of(std::string_view name);

}  // namespace graft
