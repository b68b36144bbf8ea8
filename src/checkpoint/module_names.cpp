#include "checkpoint/module_names.h"

#include <algorithm>
#include <array>

namespace graft {
namespace {

constexpr std::string_view kTower = "vision_tower.";
constexpr std::string_view kNestedTower = "vision_tower.vision_model.";

constexpr std::array<std::string_view, 5> kPrefixes = {
    "model.", "model.language_model.", "language_model.model.", "language_model.", ""};

std::string_view without_prefix(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) {
    name.remove_prefix(name.find('.') + 1);
  }
  return name;
}

std::string replaced(std::string name, std::string_view old_text, std::string_view new_text) {
  if (const std::size_t at = name.find(old_text); at != std::string::npos) {
    name.replace(at, old_text.size(), new_text);
  }
  return name;
}

}  // namespace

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
  name.append(stored);
  constexpr std::string_view kPeft = "base_model.model.";
  if (name.starts_with(kPeft)) name.erase(0, kPeft.size());
  return replaced(std::move(name), "language_model.visual.", "visual.");
}

std::string common_name(std::string_view name) {
  // Gemma 4's tower wraps each projection, and some trainers unwrap it.
  if (leaf_of(name) == "linear") name = parent_of(name);
  return replaced(replaced(std::string(without_prefix(name)), kNestedTower, kTower), ".moe.experts",
                  ".experts");
}

std::vector<std::string> spellings_of(std::string_view name) {
  std::vector<std::string> names = {std::string(name)};
  const std::string flat = replaced(std::string(without_prefix(name)), kNestedTower, kTower);
  for (const std::string& rest : {flat, replaced(flat, kTower, kNestedTower)}) {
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
