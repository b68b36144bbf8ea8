#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/pictures.h"
#include "support/engines.h"
#include "work_counts.h"

namespace graft::test {
namespace {

struct Case {
  const char* name;
  const char* model;
  const char* adapter;
  const char* dtype;
};

struct Served {
  std::vector<Output> outputs;
  std::uint64_t num_steps = 0;
  nlohmann::json counters;  // the simulator's, or null on a real driver
};

// Three requests that decode together, and end at different times.
Served serve(const Case& one, bool is_eager) {
  EngineOptions options = options_for(one.model);
  options.device = "cuda";
  options.dtype = one.dtype;
  options.enforce_eager = is_eager;
  Engine engine(options);
  EXPECT_EQ(engine.info().device, "cuda");
  std::vector<Request> requests = {make_request(9, 24), make_request(14, 20, 1),
                                   make_request(3, 12, 2)};
  requests[1].adapter = engine.load_adapter(fixture("adapters") / one.adapter);
  requests[2].sampling.temperature = 0.9F;
  requests[2].sampling.repetition_penalty = 1.2F;
  requests[2].sampling.seed = 1;
  if (engine.info().image_tokens) insert_picture(engine, 0, requests[2]);

  if (is_simulated()) reset_counters(false);
  Served served{engine.generate(requests), engine.stats().num_steps};
  if (is_simulated()) served.counters = read_counters();
  return served;
}

class EngineOnGpu : public ::testing::TestWithParam<Case> {};

TEST_P(EngineOnGpu, GraphsChangeNoAnswerAndAStepWaitsOnce) {
  const Served eager = serve(GetParam(), true);
  const Served replayed = serve(GetParam(), false);
  EXPECT_TRUE(std::ranges::equal(replayed.outputs, eager.outputs, same_answer));
  if (!is_simulated()) return;
  EXPECT_EQ(eager.counters["graph_launches"], 0);
  EXPECT_GT(replayed.counters["graph_launches"], replayed.num_steps / 2);
  EXPECT_EQ(eager.counters["host_syncs"], eager.num_steps);
  EXPECT_EQ(replayed.counters["host_syncs"], replayed.num_steps);
}

INSTANTIATE_TEST_SUITE_P(
    Of, EngineOnGpu,
    ::testing::Values(Case{"llama", "llama-awq", "llama-r8", "auto"},
                      Case{"llama_in_float32", "llama-awq", "llama-r8", "float32"},
                      Case{"qwen3_5_moe", "qwen3.5-moe-gptq", "qwen3.5-moe-all", "auto"},
                      Case{"qwen2_5_vl", "qwen2.5-vl", "qwen2.5-vl-all", "auto"},
                      Case{"qwen3_vl", "qwen3-vl", "qwen3-vl-all", "auto"},
                      Case{"llama4", "llama4", "llama4-all", "auto"},
                      Case{"gemma4", "gemma4", "gemma4-all", "auto"},
                      Case{"gemma4_moe", "gemma4-moe", "gemma4-moe-all", "auto"},
                      Case{"gpt_oss", "gpt-oss-mxfp4", "gpt-oss-all", "auto"},
                      Case{"deepseek_v3", "deepseek-v3", "deepseek-v3-all", "auto"},
                      Case{"nemotron_h", "nemotron-h", "nemotron-h-all", "auto"}),
    [](const auto& one) { return one.param.name; });

}  // namespace
}  // namespace graft::test
