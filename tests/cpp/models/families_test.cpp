#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "backend/cpu/instruction_sets.h"
#include "checkpoint/config.h"
#include "support/engines.h"

namespace graft::test {
namespace {

std::vector<std::string> expectation_names() {
  std::vector<std::string> names;
  for (const auto& file : std::filesystem::directory_iterator(fixture("expected"))) {
    if (file.is_regular_file()) names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

struct Errors {
  double largest = 0;
  double mean = 0;
  bool is_on_gpu = false;
};

// One file of logprobs from transformers and PEFT, with the model that it describes.
class AgainstTransformers : public ::testing::TestWithParam<std::string> {
 protected:
  AgainstTransformers() {
    if (file_.has("config")) model_.write("config.json", file_.json()["config"].dump());
  }

  // Scores each case's prompt and greedy continuation, all cases in one batch.
  Errors score(const std::string& dtype, const std::string& instruction_set,
               bool int8_rounding = true) {
    EngineOptions options = options_for(model_.path());
    options.dtype = dtype;
    options.instruction_set = instruction_set;
    options.int8_rounding = int8_rounding;
    Engine engine(options);
    std::vector<Request> requests;
    std::vector<double> expected;
    for (const Json& entry : file_.json()["cases"]) {
      Request& request =
          requests.emplace_back(Request{entry["prompt"], {.max_tokens = 1, .prompt_logprobs = 0}});
      for (const Json& id : entry["greedy"]) request.prompt_token_ids.push_back(id);
      for (const char* key : {"prompt_logprobs", "greedy_logprobs"}) {
        expected.insert(expected.end(), entry[key].begin(), entry[key].end());
      }
      if (entry["adapter"].is_string()) {
        request.adapter =
            engine.load_adapter(fixture("adapters") / entry["adapter"].get<std::string>());
      }
    }
    Errors errors{.is_on_gpu = engine.info().device == "cuda"};
    std::size_t count = 0;
    for (const Output& output : engine.generate(requests)) {
      for (const TokenLogprobs& token : output.prompt_logprobs) {
        const double error = std::abs(token.logprob - expected.at(count++));
        errors.largest = std::max(errors.largest, error);
        errors.mean += error / static_cast<double>(expected.size());
      }
    }
    EXPECT_EQ(count, expected.size());
    return errors;
  }

  Config file_ = Config::read(fixture("expected/" + GetParam() + ".json"));
  TempFolder model_{"models/" + file_.require<std::string>("model")};
};

TEST_P(AgainstTransformers, TheReferenceBackendMatches) {
  EXPECT_LT(score("float32", "").largest, 2e-4);
}

TEST_P(AgainstTransformers, EveryInstructionSetMatchesWithoutInt8Rounding) {
  for (const cpu::KernelTable* kernels : cpu::supported_kernels()) {
    const Errors errors = score("auto", kernels->name, false);
    EXPECT_LT(errors.largest, 0.004) << kernels->name;
  }
}

// Random weights amplify rounding, but a misread weight or a lost adapter costs over 1 and 0.2.
TEST_P(AgainstTransformers, EveryInstructionSetComesClose) {
  for (const cpu::KernelTable* kernels : cpu::supported_kernels()) {
    const Errors errors = score("auto", kernels->name);
    EXPECT_LT(errors.largest, 0.5) << kernels->name;
    EXPECT_LT(errors.mean, 0.1) << kernels->name;
  }
}

INSTANTIATE_TEST_SUITE_P(Fixture, AgainstTransformers, ::testing::ValuesIn(expectation_names()),
                         [](const auto& file) {
                           std::string name = file.param;
                           std::ranges::replace_if(
                               name, [](char c) { return std::isalnum(c) == 0; }, '_');
                           return name;
                         });

}  // namespace
}  // namespace graft::test
