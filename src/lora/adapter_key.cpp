#include "lora/adapter_key.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "checkpoint/module_names.h"

namespace graft {
namespace {

using namespace std::string_view_literals;
using Part = AdapterKey::Part;
using Words = std::vector<std::string_view>;

// A key ends in `word`, then perhaps the adapter's name, then `leaf` if there is one.
struct Ending {
  std::string_view word;
  std::string_view leaf;
  Part part;
  std::string_view suffix;
};

constexpr std::array<Ending, 8> kEndings = {{
    {"lora_A", "weight", Part::kLoraA, "lora_A.weight"},
    {"lora_B", "weight", Part::kLoraB, "lora_B.weight"},
    {"lora_B", "bias", Part::kLoraBias, "lora_B.bias"},
    {"lora_embedding_A", "", Part::kEmbeddingA, "lora_embedding_A"},
    {"lora_embedding_B", "", Part::kEmbeddingB, "lora_embedding_B"},
    {"lora_magnitude_vector", "weight", Part::kMagnitude, "lora_magnitude_vector"},
    {"lora_magnitude_vector", "", Part::kMagnitude, "lora_magnitude_vector"},
    {"trainable_tokens_delta", "", Part::kTokenRows, "token_adapter.trainable_tokens_delta"},
}};

constexpr std::array kUnusedWords = {"original_module"sv, "trainable_tokens_original"sv,
                                     "lora_velora_embed"sv, "lora_monteclora_sampler"sv,
                                     "inv_freq"sv};

std::string join(std::span<const std::string_view> words) {
  return fmt::format("{}", fmt::join(words, "."));
}

Words split(std::string_view name) {
  Words words;
  for (std::size_t begin = 0, end = 0; begin <= name.size(); begin = end + 1) {
    end = std::min(name.find('.', begin), name.size());
    const std::string_view word = name.substr(begin, end - begin);
    if (!is_torch_wrapper(word)) words.push_back(word);
  }
  if (words.size() > 2 && words[0] == "base_model") {
    words.erase(words.begin(), words.begin() + (words[1] == "model" ? 2 : 1));
  }
  // Tinker's name for the head.
  if (const auto head = std::ranges::find(words, "unembed_tokens"); head != words.end()) {
    *words.erase(words.begin(), head) = "lm_head";
  }
  return words;
}

// Each take_ function moves the words that it recognizes from `words` into `key`.

void take_copy_mark(Words& words, AdapterKey& key) {
  const auto mark = std::ranges::find(words, "modules_to_save");
  if (mark == words.end()) return;
  key.is_marked_as_copy = true;
  const bool has_name = words.end() - mark > 2;
  if (has_name) key.adapter_name = mark[1];
  words.erase(mark, mark + (has_name ? 2 : 1));
}

bool take_ending(const Ending& ending, Words& words, AdapterKey& key) {
  const auto word = std::ranges::find(words, ending.word);
  if (word == words.end() || (!ending.leaf.empty() && words.back() != ending.leaf)) return false;
  const auto num_names = words.end() - word - (ending.leaf.empty() ? 1 : 2);
  if (num_names > 1) return false;
  if (num_names == 1) key.adapter_name = word[1];
  key.part = ending.part;
  key.suffix = ending.suffix;
  words.erase(word, words.end());
  std::erase(words, "token_adapter");
  return true;
}

void take_parameter(Words& words, AdapterKey& key) {
  if (words.empty()) return;
  const auto parameter = std::find(words.begin(), words.end() - 1, "weight");
  const auto wrapper = std::find_if(words.begin(), parameter, [](std::string_view word) {
    return word == "token_adapter" || word == "base_layer";
  });
  // Only wrappers may stand between the module and its parameter.
  const bool is_wrapped =
      wrapper != parameter && parameter[-1] == "base_layer" && parameter - wrapper <= 2;
  const auto module_end = is_wrapped ? wrapper : parameter;
  key.parameter = join({parameter, words.end()});
  key.suffix = join({module_end, words.end()});
  words.erase(module_end, words.end());
}

}  // namespace

std::string AdapterKey::spelled_by_peft() const {
  return fmt::format("base_model.model.{}.{}", module, suffix);
}

AdapterKey parse_adapter_key(std::string_view name) {
  Words words = split(name);
  if (std::ranges::find_first_of(words, kUnusedWords) != words.end()) return {Part::kUnused};
  AdapterKey key;
  take_copy_mark(words, key);
  const auto takes = [&](const Ending& ending) { return take_ending(ending, words, key); };
  if (std::ranges::none_of(kEndings, takes)) take_parameter(words, key);
  key.module = join(words);
  return key;
}

}  // namespace graft
