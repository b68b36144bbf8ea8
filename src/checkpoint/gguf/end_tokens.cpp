#include "checkpoint/gguf/end_tokens.h"

#include <algorithm>
#include <array>
#include <map>

#include "checkpoint/config_sizes.h"

namespace graft::gguf {
namespace {

constexpr int kControlToken = 3;
constexpr int kUserDefinedToken = 4;

constexpr auto kEndTexts = std::to_array<std::string_view>(
    {"<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
     "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>",
     "[EOS]", "[EOT]", "<｜end▁of▁sentence｜>", "</s>"});

// The ids of the control and user-defined tokens, by text.
std::map<std::string_view, int> added_tokens(const GgufFile& file) {
  const auto stored = [&](std::string_view key) {
    const auto found = file.metadata().find(key);
    return found == file.metadata().end() ? GgufValue() : found->second;
  };
  const std::vector<std::string_view> texts = stored("tokenizer.ggml.tokens").texts();
  const std::vector<double> types = stored("tokenizer.ggml.token_type").numbers();
  std::map<std::string_view, int> ids;
  for (std::size_t id = 0; id < std::min(texts.size(), types.size()); ++id) {
    // Gemma's user-defined </s> is the HTML tag.
    if (types[id] == kControlToken || (types[id] == kUserDefinedToken && texts[id] != "</s>")) {
      ids.emplace(texts[id], static_cast<int>(id));
    }
  }
  return ids;
}

}  // namespace

std::vector<int> end_tokens(const GgufFile& file) {
  const Config tokenizer = file.settings("tokenizer");
  std::vector<int> ids;
  for (const char* key : {"ggml.eos_token_id", "ggml.eot_token_id", "ggml.eom_token_id"}) {
    // Some files write 2^32 - 1 for none.
    const double id = tokenizer.find<double>(key).value_or(-1);
    if (id >= 0 && id < kMaxWidth) ids.push_back(static_cast<int>(id));
  }
  auto added = added_tokens(file);
  // In gpt-oss's format, <|end|> ends one of the several messages of a reply.
  if (added.contains("<|return|>")) added.erase("<|end|>");
  for (const std::string_view text : kEndTexts) {
    if (const auto found = added.find(text); found != added.end()) ids.push_back(found->second);
  }
  return ids;
}

}  // namespace graft::gguf
