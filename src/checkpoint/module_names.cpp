#include "checkpoint/module_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace graft {
namespace {

// A part of a name as common_name() has it, and as some classes or versions have it instead.
struct Respelling {
  std::string_view common;
  std::string_view other;
};

constexpr std::array<Respelling, 6> kRespellings = {{
    {"vision_tower.", "vision_tower.vision_model."},
    {"embed_vision", "vision_embedder"},
    {"embed_vision.", "embed_vision.multimodal_embedder."},
    {".experts", ".moe.experts"},
    {".mlp.", ".block_sparse_moe."},
    {".router", ".router.layer"},
}};

constexpr auto kPrefixes = std::to_array<std::string_view>({
    "model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "transformer.",
    "backbone.",
    "bert.",
    "roberta.",
    "mpnet.",
    "distilbert.",
    "distilbert.transformer.",
    "",
});

std::string_view without_prefix(std::string_view name) {
  const auto begins = [&](std::string_view prefix) {
    return !prefix.empty() && name.starts_with(prefix);
  };
  while (std::ranges::any_of(kPrefixes, begins)) name.remove_prefix(name.find('.') + 1);
  return name;
}

std::string replaced(std::string name, std::string_view old_text, std::string_view new_text) {
  if (const std::size_t at = name.find(old_text); at != std::string::npos) {
    name.replace(at, old_text.size(), new_text);
  }
  return name;
}

std::string in_common_words(std::string_view name) {
  std::string words(without_prefix(name));
  for (const auto& [common, other] : kRespellings)
    words = replaced(std::move(words), other, common);
  return words;
}

}  // namespace

std::string_view numbered_projection(std::string_view projection) {
  return projection == "gate_proj" ? "w1" : projection == "down_proj" ? "w2" : "w3";
}

bool is_torch_wrapper(std::string_view word) {
  return word == "_orig_mod" || word == "module" || word == "_fsdp_wrapped_module" ||
         word == "_checkpoint_wrapped_module";
}

std::string plain_name(std::string_view stored) {
  std::string name;
  std::string_view previous;
  for (std::size_t dot = 0; (dot = stored.find('.')) != std::string_view::npos;
       stored.remove_prefix(dot + 1)) {
    const std::string_view word = stored.substr(0, dot);
    if (is_torch_wrapper(word) || (word == previous && word == "language_model")) continue;
    name.append(previous = word).push_back('.');
  }
  // The first encoders were saved with TensorFlow's names.
  if (previous == "LayerNorm" && stored == "gamma") stored = "weight";
  if (previous == "LayerNorm" && stored == "beta") stored = "bias";
  name.append(stored);
  constexpr std::string_view kPeft = "base_model.model.";
  if (name.starts_with(kPeft)) name.erase(0, kPeft.size());
  return replaced(std::move(name), "language_model.visual.", "visual.");
}

std::string common_name(std::string_view name) {
  // Gemma 4's tower wraps each projection, and some trainers unwrap it.
  if (leaf_of(name) == "linear") name = parent_of(name);
  std::string words = in_common_words(name);
  const std::string_view group = parent_of(parent_of(words));
  if (leaf_of(group) != "experts") return words;
  // Unsloth keeps a list for each projection: "experts.down_projs.3" is "experts.3.down_proj".
  if (const std::string_view list = leaf_of(parent_of(words)); list.ends_with("_projs")) {
    return fmt::format("{}.{}.{}", group, leaf_of(words), list.substr(0, list.size() - 1));
  }
  for (const std::string_view projection : {"gate_proj", "up_proj", "down_proj"}) {
    if (leaf_of(words) == numbered_projection(projection)) {
      return fmt::format("{}.{}", parent_of(words), projection);
    }
  }
  return words;
}

std::vector<std::string> spellings_of(std::string_view name) {
  std::vector<std::string> names = {std::string(name)};
  std::vector<std::string> rests = {in_common_words(name)};
  for (const auto& [common, other] : kRespellings) {
    for (std::size_t i = 0, count = rests.size(); i < count; ++i) {
      if (rests[i].find(common) != std::string::npos)
        rests.push_back(replaced(rests[i], common, other));
    }
  }
  for (const std::string& rest : rests) {
    for (const std::string_view prefix : kPrefixes) {
      std::string other = std::string(prefix) + rest;
      if (std::ranges::find(names, other) == names.end()) names.push_back(std::move(other));
    }
  }
  return names;
}

std::string_view parent_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? "" : name.substr(0, dot);
}

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

}  // namespace graft
