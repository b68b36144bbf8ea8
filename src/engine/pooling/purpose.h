#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/config.h"
#include "checkpoint/ledger.h"
#include "graft/engine.h"
#include "pooling/sentence_files.h"

namespace graft {

// What a checkpoint is served for.
enum class Purpose : std::uint8_t {
  kGenerate,
  kEmbed,
  kSentenceModules,  // as modules.json says
  kLabelTokens,      // as classifier_from_token says
  kClassify,
  kClassifyTokens,
  kReward,
  kProcessReward,
  kAdaptersClassify,  // --convert classify on a bare model
};

// Throws OptionError if `runner` or `convert` is unknown, or if they contradict each other.
void check_runner(const EngineOptions& options);

// The model's sentence-transformers files, unless the options rule out pooling.
std::optional<SentenceFiles> find_sentence_files(const EngineOptions& options);

// Follows vLLM: the options come first, then modules.json, then the name of the architecture. The
// result is kGenerate for an encoder that names no architecture. Throws OptionError.
Purpose choose_purpose(const EngineOptions& options, const Config& config, const Ledger& ledger,
                       const std::optional<SentenceFiles>& files);

// Whether the model must compute the logits of tokens.
bool needs_logits(Purpose purpose, const std::optional<SentenceFiles>& files);

}  // namespace graft
