#include <fmt/format.h>

#include "base/digest.h"
#include "engine/local_engine.h"
#include "support/backends.h"
#include "support/engines.h"
#include "support/ids.h"

namespace graft::test {
namespace {

struct Served {
  const char* model;
  const char* adapter;
  const char* quantization = "";
  const char* kv_cache_dtype = "auto";
};

// Of the tokens and logprobs of a sampled request, with the adapter and without.
std::uint64_t digest_of(const Served& served, const cpu::KernelTable& kernels) {
  EngineOptions options = options_for(served.model);
  options.device = "cpu";
  options.quantization = served.quantization;
  options.kv_cache_dtype = served.kv_cache_dtype;
  Outbox outbox;
  const auto engine =
      make_local_engine(options, probe_process_limits(), outbox, {.kernels = &kernels});
  std::vector<Request> requests(2, make_request(21, 6));
  for (Request& request : requests) {
    request.sampling.temperature = 0.8F;
    request.sampling.top_p = 0.9F;
    request.sampling.seed = 3;
    request.sampling.prompt_logprobs = 0;
  }
  requests[1].adapter = engine->load_adapter(fixture("adapters") / served.adapter, nullptr);
  engine->submit(requests, ids_from(0, requests.size()));

  std::array<Digest, 2> digests;
  for (std::size_t num_ended = 0; num_ended < requests.size();) {
    for (const Output& output : outbox.take(std::chrono::minutes(1))) {
      num_ended += output.finish_reason ? 1 : 0;
      EXPECT_EQ(output.finish_reason.value_or(FinishReason::kLength), FinishReason::kLength)
          << output.error;
      Digest& digest = digests.at(output.request_id);
      for (const auto* tokens : {&output.prompt_logprobs, &output.logprobs}) {
        for (const TokenLogprobs& token : *tokens) {
          digest = digest.with_value(token.token_id).with_value(token.logprob);
        }
      }
    }
  }
  return Digest().with_value(digests).low;
}

// `./run arm` compares the digests that this prints between x86 and Arm.
TEST(SameBits, EveryInstructionSetSamplesTheSameTokensAndLogprobs) {
  std::vector<const cpu::KernelTable*> sets = KernelTest::all();
#ifndef GRAFT_NO_STAND_IN
  sets.push_back(&cpu::wide_amx::kernels());
#endif
  const cpu::KernelTable& portable = *cpu::supported_kernels().back();
  for (const Served& served : {Served{"llama-awq", "llama-r8"},
                               {"llama-nf4", "llama-r64", "", "fp8"},
                               {"llama-fp8", "llama-r8", "", "int8_per_token_head"},
                               {"qwen3.5-moe-gptq", "qwen3.5-moe-all"},
                               {"gpt-oss-mxfp4", "gpt-oss-all"},
                               {"granite-hybrid", "granite-hybrid-dora", "int8"},
                               {"deepseek-v3", "deepseek-v3-all", "int4"},
                               {"gemma2", "gemma2-all"}}) {
    const std::uint64_t expected = digest_of(served, portable);
    fmt::print("digest of {}: {:016x}\n", served.model, expected);
    for (const cpu::KernelTable* set : sets) {
      if (set == &portable) continue;
      cpu::KernelTable kernels = *set;
      if (kernels.has_bf16_dot) {
        kernels.has_bf16_dot = false;
        kernels.float_matmul = portable.float_matmul;
      }
      EXPECT_EQ(digest_of(served, kernels), expected) << served.model << " on " << set->name;
    }
  }
}

}  // namespace
}  // namespace graft::test
