#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/config.h"
#include "support/engines.h"
#include "support/test_names.h"

namespace graft::test {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

// What PEFT computed with one adapter of fixtures/peft on one model.
struct PeftCase {
  std::string adapter;
  std::string model;
  Request request;               // scores the prompt and PEFT's greedy tokens, or classifies
  std::vector<double> expected;  // those logprobs, or the label logits

  [[nodiscard]] std::filesystem::path folder() const { return fixture("peft") / adapter; }
};

inline std::vector<std::string> peft_adapter_names() {
  std::vector<std::string> names;
  for (const auto& folder : std::filesystem::directory_iterator(fixture("peft"))) {
    if (folder.is_directory()) names.push_back(folder.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

// The first is on the model that the adapter was made for.
inline std::vector<PeftCase> peft_cases(const std::string& adapter) {
  const Config file = Config::read(fixture("peft") / adapter / "expected.json");
  std::vector<PeftCase> cases;
  for (const Json& entry : file.json()["cases"]) {
    PeftCase& one = cases.emplace_back(
        PeftCase{adapter,
                 entry["model"],
                 {entry["prompt"], {.max_tokens = 1, .temperature = 0, .prompt_logprobs = 0}}});
    one.request.classify = entry.contains("label_logits");
    for (const Json& id : entry.value("greedy", Json::array()))
      one.request.prompt_token_ids.push_back(id);
    for (const char* key : {"prompt_logprobs", "greedy_logprobs", "label_logits"}) {
      for (const Json& value : entry.value(key, Json::array())) one.expected.push_back(value);
    }
  }
  return cases;
}

inline EngineOptions exact_options(const std::filesystem::path& model) {
  EngineOptions options = options_for(model);
  options.dtype = "float32";
  return options;
}

inline Output run_with(Engine& engine, Request request, std::shared_ptr<const Adapter> adapter) {
  request.adapter = std::move(adapter);
  return engine.generate({request}).front();
}

struct Distance {
  double largest = 0;
  double mean = 0;
};

inline Distance distance_from_peft(Engine& engine, const PeftCase& one,
                                   std::shared_ptr<const Adapter> adapter) {
  const Output output = run_with(engine, one.request, std::move(adapter));
  std::vector<float> values = output.label_logits;
  for (const TokenLogprobs& token : output.prompt_logprobs) values.push_back(token.logprob);
  EXPECT_EQ(values.size(), one.expected.size()) << output.error;
  Distance distance;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double error = std::abs(values[i] - one.expected.at(i));
    distance.largest = std::max(distance.largest, error);
    distance.mean += error / static_cast<double>(values.size());
  }
  return distance;
}

// For the reference backend, whose sums are in another order than torch's.
constexpr double kExact = 2e-4;

}  // namespace graft::test
