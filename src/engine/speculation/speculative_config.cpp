#include "engine/speculation/speculative_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/text.h"
#include "checkpoint/config_sizes.h"

namespace graft {
namespace {

constexpr int kMaxDraftTokens = 1024;
constexpr std::array<std::string_view, 5> kLookupKeys = {
    "method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"};
// Python reads "revision", when it turns a hub name into a folder.
constexpr std::array<std::string_view, 8> kNetworkKeys = {
    "method",   "model",         "num_speculative_tokens", "quantization",
    "revision", "max_model_len", "draft_sample_method",    "adaptive"};

bool names_lookup(std::string_view name) {
  return name == "ngram" || name == "[ngram]" || name == "ngram_gpu";
}

std::optional<int> find_token_count(const Config& config, std::string_view key) {
  const auto count = config.find<int>(key);
  if (count && (*count < 1 || *count > kMaxDraftTokens)) {
    config.fail(key, fmt::format("is {}. Give a number from 1 to {}.", *count, kMaxDraftTokens));
  }
  return count;
}

LookupSettings read_lookup_settings(const Config& config) {
  LookupSettings settings;
  const auto least = find_token_count(config, "prompt_lookup_min");
  const auto most = find_token_count(config, "prompt_lookup_max");
  settings.prompt_lookup_min = least.value_or(most.value_or(settings.prompt_lookup_min));
  settings.prompt_lookup_max = most.value_or(settings.prompt_lookup_min);
  if (settings.prompt_lookup_min > settings.prompt_lookup_max) {
    config.fail("prompt_lookup_min",
                fmt::format("is {}, above prompt_lookup_max, which is {}. Lower it.",
                            settings.prompt_lookup_min, settings.prompt_lookup_max));
  }
  settings.num_speculative_tokens =
      find_token_count(config, "num_speculative_tokens").value_or(settings.num_speculative_tokens);
  return settings;
}

DraftMethod read_draft_method(const Config& config, std::string_view name) {
  if (name == "draft_model") return DraftMethod::kModel;
  if (name == "eagle3") return DraftMethod::kEagle3;
  if (name == "mtp" || name.ends_with("_mtp")) return DraftMethod::kMtp;
  config.fail("method",
              fmt::format("is '{}'. Use ngram, draft_model, mtp or eagle3.", printable(name)));
}

NetworkSettings read_network_settings(const Config& config, std::string_view method) {
  NetworkSettings settings{read_draft_method(config, method),
                           config.find<std::string>("model").value_or(""),
                           config.find<std::string>("quantization").value_or("")};
  if (settings.model.empty() && settings.method != DraftMethod::kMtp) {
    config.fail("model",
                fmt::format("is missing. Name the checkpoint that '{}' drafts with.", method));
  }
  settings.num_speculative_tokens =
      find_token_count(config, "num_speculative_tokens").value_or(settings.num_speculative_tokens);
  settings.max_model_len = read_size(config, "max_model_len", kMaxPositions, kMaxPositions);
  settings.is_adaptive = config.find<bool>("adaptive").value_or(true);
  const auto sampling = config.find<std::string>("draft_sample_method").value_or("probabilistic");
  settings.is_greedy = sampling == "greedy";
  if (!settings.is_greedy && sampling != "probabilistic") {
    config.fail("draft_sample_method",
                fmt::format("is '{}'. Use greedy or probabilistic.", printable(sampling)));
  }
  return settings;
}

Config parse_speculation(const std::string& text) {
  try {
    return Config::parse(text, "--speculative-config");
  } catch (const CheckpointError&) {
    throw OptionError(fmt::format(
        R"(--speculative-config is '{}'. Give a JSON object such as {{"method": "ngram"}}.)",
        printable(text)));
  }
}

SpeculativeConfig interpret_speculation(const Config& config) {
  if (config.keys().empty()) return {};
  const std::string model = config.find<std::string>("model").value_or("");
  const std::string method =
      config.find<std::string>("method").value_or(names_lookup(model) ? model : "draft_model");
  SpeculativeConfig result;
  std::span<const std::string_view> known_keys = kLookupKeys;
  if (names_lookup(method)) {
    result.lookup = read_lookup_settings(config);
  } else {
    // Release 0.1.0 started with any settings for these methods.
    try {
      result.network = read_network_settings(config, method);
    } catch (const CheckpointError& error) {
      return {.warnings = {without_speculation(error.what())}};
    }
    known_keys = kNetworkKeys;
  }
  for (const std::string& key : config.keys()) {
    if (std::ranges::count(known_keys, key) > 0) continue;
    result.warnings.push_back(config.where(key) + " has no effect in graft.");
  }
  return result;
}

}  // namespace

std::string without_speculation(std::string_view cause) {
  return fmt::format("graft runs without speculation, which changes no output. {}", cause);
}

SpeculativeConfig read_speculative_config(const std::string& text) {
  if (text.empty()) return {};
  try {
    return interpret_speculation(parse_speculation(text));
  } catch (const CheckpointError& error) {
    throw OptionError(error.what());
  }
}

}  // namespace graft
