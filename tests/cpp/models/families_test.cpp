#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "engine/local_engine.h"
#include "support/backends.h"
#include "support/engines.h"
#include "support/ids.h"
#include "support/test_names.h"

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
  // Without the cases whose adapter is in float32. The CPU's kernels round those to BF16.
  double largest_of_exact_weights = 0;
  std::map<RequestId, std::vector<TokenLogprobs>> logprobs;
};

bool is_float32(const std::filesystem::path& adapter) {
  const auto tensors = read_safetensors(FileBytes::map(adapter / "adapter_model.safetensors"));
  return std::ranges::any_of(tensors, [](const StoredTensor& tensor) {
    return tensor.dtype == DType::kF32 && tensor.name.ends_with("lora_A.weight");
  });
}

// One file of logprobs from transformers and PEFT, with the model that it describes.
class AgainstTransformers : public ::testing::TestWithParam<std::string> {
 protected:
  AgainstTransformers() {
    if (file_.has("config")) model_.write("config.json", file_.json()["config"].dump());
  }

  // Scores each case's prompt and greedy continuation, all cases in one batch.
  Errors score(const cpu::KernelTable* kernels = nullptr) {
    Outbox outbox;
    std::unique_ptr<EngineCore> engine;
    start_on_best_device(options_, [&](const EngineOptions& options) {
      engine = make_local_engine(options, probe_process_limits(), outbox, {.kernels = kernels});
    });
    is_on_gpu_ = engine->info().device == "cuda";
    const Json& cases = file_.json()["cases"];
    std::vector<Request> requests;
    std::vector<bool> is_exact;
    for (const Json& entry : cases) {
      Request& request =
          requests.emplace_back(Request{entry["prompt"], {.max_tokens = 1, .prompt_logprobs = 0}});
      for (const Json& id : entry["greedy"]) request.prompt_token_ids.push_back(id);
      is_exact.push_back(true);
      if (!entry["adapter"].is_string()) continue;
      const auto folder = fixture("adapters") / entry["adapter"].get<std::string>();
      request.adapter = engine->load_adapter(folder, nullptr);
      is_exact.back() = !is_float32(folder);
    }
    engine->submit(requests, ids_from(0, requests.size()));

    Errors errors;
    std::size_t num_tokens = 0;
    for (std::size_t num_ended = 0; num_ended < cases.size();) {
      for (const Output& output : outbox.take(std::chrono::minutes(1))) {
        ++num_ended;
        const Json& entry = cases[output.request_id];
        std::vector<double> expected = entry["prompt_logprobs"];
        expected.insert(expected.end(), entry["greedy_logprobs"].begin(),
                        entry["greedy_logprobs"].end());
        EXPECT_EQ(output.prompt_logprobs.size(), expected.size()) << output.error;
        errors.logprobs[output.request_id] = output.prompt_logprobs;
        double largest = 0;
        for (std::size_t i = 0; i < expected.size(); ++i, ++num_tokens) {
          const double error = std::abs(output.prompt_logprobs.at(i).logprob - expected[i]);
          largest = std::max(largest, error);
          errors.mean += error;
        }
        errors.largest = std::max(errors.largest, largest);
        if (!is_exact[output.request_id]) continue;
        errors.largest_of_exact_weights = std::max(errors.largest_of_exact_weights, largest);
      }
    }
    errors.mean /= static_cast<double>(num_tokens);
    return errors;
  }

  // Among the sets without a BF16 dot product.
  void expect_same_bits(const cpu::KernelTable& kernels, const Errors& errors) {
    if (kernels.has_bf16_dot) return;
    if (!first_) first_ = errors;
    EXPECT_TRUE(errors.logprobs == first_->logprobs) << kernels.name;
  }

  std::optional<Errors> first_;
  Config file_ = Config::read(fixture("expected/" + GetParam() + ".json"));
  TempFolder model_{"models/" + file_.require<std::string>("model")};
  EngineOptions options_ = options_for(model_.path());
  bool is_on_gpu_ = false;
};

TEST_P(AgainstTransformers, TheReferenceBackendMatches) {
  options_.dtype = "float32";
  EXPECT_LT(score().largest, 2e-4);
}

// Only rounding to 16 bits remains. On the CPU the limit is FAST of test_reference.py. A GPU rounds
// only to FP16, and must meet the limit that the tests of PEFT's options set for that.
TEST_P(AgainstTransformers, TheTunedBackendMatchesWithoutInt8Rounding) {
  options_.int8_rounding = false;
  options_.instruction_set = "portable";
  const double largest = score().largest;
  EXPECT_LT(largest, is_on_gpu_ ? 0.03 : 0.1);
}

// 0.02 is tight enough to show a subtle fault in one set's kernels. It cannot hold where an adapter
// is rounded to BF16, or where a BF16 dot product rounds the activations.
TEST_P(AgainstTransformers, EveryInstructionSetMatchesWithoutInt8Rounding) {
  options_.int8_rounding = false;
  for (const cpu::KernelTable* kernels : KernelTest::all()) {
    const Errors errors = score(kernels);
    expect_same_bits(*kernels, errors);
    EXPECT_LT(errors.largest, 0.1) << kernels->name;
    if (kernels->has_bf16_dot) continue;
    EXPECT_LT(errors.largest_of_exact_weights, 0.02) << kernels->name;
  }
}

// Random weights amplify int8 rounding. A misread weight or a lost adapter is still far outside
// these bounds: its largest error is over 1, and its mean over 0.2.
TEST_P(AgainstTransformers, EveryInstructionSetComesClose) {
  for (const cpu::KernelTable* kernels : KernelTest::all()) {
    const Errors errors = score(kernels);
    expect_same_bits(*kernels, errors);
    EXPECT_LT(errors.largest, 0.5) << kernels->name;
    EXPECT_LT(errors.mean, 0.1) << kernels->name;
  }
}

INSTANTIATE_TEST_SUITE_P(Fixture, AgainstTransformers, ::testing::ValuesIn(expectation_names()),
                         as_test_name);

}  // namespace
}  // namespace graft::test
