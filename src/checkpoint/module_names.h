#pragma once

#include <string>
#include <string_view>
#include <vector>

// One module has several names, by the class that held it and the version of transformers.

namespace graft {

// Whether torch.compile, DDP, FSDP or gradient checkpointing adds this word to a path.
bool is_torch_wrapper(std::string_view word);

// A checkpoint's name for a tensor without those words, PEFT's prefix, and the extra
// "language_model." with which transformers up to 5.5.3 saved Qwen3.5.
std::string plain_name(std::string_view stored);

// What all of a module's names have in common, and no other module's: "layers.0.mlp" for the
// decoder's, "vision_tower.encoder.layers.0.mlp" for a tower's.
std::string common_name(std::string_view name);

// `name` itself, then the same module under each other class's prefix.
std::vector<std::string> spellings_of(std::string_view name);

// The name of the module that holds this one, and the rest: "a.b" and "c" for "a.b.c".
std::string_view parent_of(std::string_view name);
std::string_view leaf_of(std::string_view name);

}  // namespace graft
