#include "engine/pooling/purpose.h"

#include <fmt/format.h>

#include <array>
#include <string_view>
#include <utility>

#include "base/text.h"

namespace graft {
namespace {

// By the end of an architecture's name. The first match counts.
constexpr auto kArchitectureEndings = std::to_array<std::pair<std::string_view, Purpose>>({
    {"ForSequenceClassification", Purpose::kClassify},
    {"ForTokenClassification", Purpose::kClassifyTokens},
    {"ForProcessRewardModel", Purpose::kProcessReward},
    {"ForRewardModel", Purpose::kReward},
    {"ChatModel", Purpose::kGenerate},
    {"LMHeadModel", Purpose::kGenerate},
    {"Model", Purpose::kEmbed},
});

Purpose saved_purpose(const Config& config, const Ledger& ledger) {
  const auto names = config.find<std::vector<std::string>>("architectures");
  if (!names || names->empty()) return Purpose::kGenerate;
  for (const auto& [ending, purpose] : kArchitectureEndings) {
    if (!names->front().ends_with(ending)) continue;
    // Some trainers write the bare model's name over a whole language model.
    const bool has_head =
        ledger.has_module("lm_head") || ledger.has_module("language_model.lm_head");
    return purpose == Purpose::kEmbed && has_head ? Purpose::kGenerate : purpose;
  }
  return Purpose::kGenerate;
}

}  // namespace

void check_runner(const EngineOptions& options) {
  const std::string& runner = options.runner;
  const std::string& convert = options.convert;
  if (runner != "auto" && runner != "generate" && runner != "pooling") {
    throw OptionError(
        fmt::format("--runner is '{}'. Use auto, generate or pooling.", printable(runner)));
  }
  if (convert != "auto" && convert != "none" && convert != "embed" && convert != "classify") {
    throw OptionError(
        fmt::format("--convert is '{}'. Use auto, none, embed or classify.", printable(convert)));
  }
  // With --convert classify it can still generate, and classify with adapters' heads.
  if (runner == "generate" && convert == "embed") {
    throw OptionError("--convert embed contradicts --runner generate. Leave one of them out.");
  }
}

std::optional<SentenceFiles> find_sentence_files(const EngineOptions& options) {
  return options.runner == "generate" ? std::nullopt : read_sentence_files(options.model);
}

Purpose choose_purpose(const EngineOptions& options, const Config& config, const Ledger& ledger,
                       const std::optional<SentenceFiles>& files) {
  const Purpose saved = saved_purpose(config, ledger);
  const bool classifies = saved != Purpose::kGenerate && saved != Purpose::kEmbed;
  if (options.runner == "generate") {
    if (!classifies) return Purpose::kGenerate;
    throw OptionError(
        fmt::format("--runner is generate, but {} names a classifier, which cannot generate. Leave "
                    "the flag out.",
                    config.where("architectures")));
  }
  if (options.convert == "embed") {
    const bool pools = files && files->has(SentenceModule::Kind::kPooling);
    return pools ? Purpose::kSentenceModules : Purpose::kEmbed;
  }
  const bool converts = options.convert == "classify";
  if (config.has("classifier_from_token") &&
      (classifies || converts || options.runner == "pooling")) {
    return Purpose::kLabelTokens;
  }
  if (files && !files->modules.empty()) return Purpose::kSentenceModules;
  if (classifies) return saved;
  if (files) return Purpose::kClassify;
  if (converts) {
    const bool has_head = ledger.has_module("score") || ledger.has_module("classifier");
    if (has_head) return Purpose::kClassify;
    // A language model goes on generating beside its adapters' heads.
    return saved == Purpose::kGenerate ? saved : Purpose::kAdaptersClassify;
  }
  return options.runner == "pooling" ? Purpose::kEmbed : saved;
}

bool needs_logits(Purpose purpose, const std::optional<SentenceFiles>& files) {
  if (purpose == Purpose::kSentenceModules)
    return files.value().has(SentenceModule::Kind::kLogitScore);
  return purpose == Purpose::kGenerate || purpose == Purpose::kLabelTokens;
}

}  // namespace graft
