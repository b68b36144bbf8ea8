#include "engine/speculation/speculative_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "checkpoint/config.h"

namespace graft {
namespace {

constexpr int kMaxLookupTokens = 1024;
constexpr std::array<std::string_view, 5> kLookupKeys = {
    "method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"};

bool names_lookup(std::string_view name) {
  return name == "ngram" || name == "[ngram]" || name == "ngram_gpu";
}

std::optional<int> find_token_count(const Config& config, std::string_view key) {
  const auto count = config.find<int>(key);
  if (count && (*count < 1 || *count > kMaxLookupTokens)) {
    config.fail(key, fmt::format("is {}. Give a number from 1 to {}.", *count, kMaxLookupTokens));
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
  if (!names_lookup(method)) {
    return {.warnings = {fmt::format(
                "--speculative-config: the method is '{}', and graft has only 'ngram'. It runs "
                "without speculation, which changes no output.",
                printable(method))}};
  }
  SpeculativeConfig result{read_lookup_settings(config)};
  for (const std::string& key : config.keys()) {
    if (std::ranges::count(kLookupKeys, key) > 0) continue;
    result.warnings.push_back(config.where(key) + " has no effect in graft.");
  }
  return result;
}

}  // namespace

SpeculativeConfig read_speculative_config(const std::string& text) {
  if (text.empty()) return {};
  try {
    return interpret_speculation(parse_speculation(text));
  } catch (const CheckpointError& error) {
    throw OptionError(error.what());
  }
}

}  // namespace graft
