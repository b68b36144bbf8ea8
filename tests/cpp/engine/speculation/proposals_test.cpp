#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "backend/forwarding_backend.h"
#include "checkpoint/json.h"
#include "engine/local_engine.h"
#include "engine/traffic.h"
#include "support/ids.h"

namespace graft::test {
namespace {

struct Proposal {
  int index = 0;  // in the output
  TokenLogprobs token;
};

// For each step, what was drafted before it. The request must ask for no logprobs, so that only
// drafts have any.
using Proposals = std::vector<std::vector<Proposal>>;

class ProposalRecorder final : public ForwardingBackend {
 public:
  ProposalRecorder(std::unique_ptr<Backend> inner, Proposals& proposals)
      : ForwardingBackend(std::move(inner)), proposals_(proposals) {}

  Pending<std::vector<Sampled>> sample(Tensor logits, std::span<const SampleOp> ops) override {
    std::vector<Sampled> results = inner().sample(logits, ops)();
    if (ops.front().num_top_logprobs) {
      proposals_.back().push_back(
          {static_cast<int>(ops.front().output.size()), results.front().token});
    } else {
      proposals_.emplace_back();
    }
    return [results] { return results; };
  }

 private:
  Proposals& proposals_;
};

// Runs the request several times on one engine, and returns the last run's output and proposals.
std::pair<std::vector<TokenId>, Proposals> record_proposals(EngineOptions options,
                                                            const Request& request, int num_runs) {
  options.dtype = "float32";
  options.device = "cpu";
  Proposals proposals;
  Outbox outbox;
  const auto engine =
      make_local_engine(options, probe_process_limits(), outbox,
                        {.wrap_backend = [&](std::unique_ptr<Backend> inner) {
                          return std::make_unique<ProposalRecorder>(std::move(inner), proposals);
                        }});
  EXPECT_THAT(engine->info().warnings, ::testing::IsEmpty());
  std::vector<TokenId> tokens;
  for (int run = 1; run <= num_runs; ++run) {
    proposals.clear();
    tokens.clear();
    Request submitted = request;
    // A head publishes a block a few tokens after the target does.
    if (run < num_runs) submitted.sampling.max_tokens += 8;
    engine->submit({submitted}, ids_from(run, 1));
    for (bool has_ended = false; !has_ended;) {
      for (const Output& output : outbox.take(std::chrono::seconds(1))) {
        std::ranges::copy(output.token_ids, std::back_inserter(tokens));
        has_ended = output.finish_reason.has_value();
      }
    }
  }
  engine->stop();
  return {tokens, proposals};
}

class DraftHead : public ::testing::TestWithParam<std::string> {};

TEST_P(DraftHead, ProposesWhatItsReferenceDoes) {
  const std::filesystem::path folder = fixture("drafts") / GetParam();
  const Json expected = Json::parse(std::ifstream(folder / "expected.json"));
  EngineOptions options = options_for(fixture(expected["target"].get<std::string>()));
  options.max_num_batched_tokens = 16;
  options.speculative_config = fmt::format(
      R"({{"method": "{}", "model": "{}", "num_speculative_tokens": 3, "adaptive": false}})",
      GetParam().substr(0, GetParam().find('-')), folder.string());

  std::size_t num_compared = 0;
  int num_runs = 0;
  for (const Json& each : expected["cases"]) {
    const auto output = each["output"].get<std::vector<TokenId>>();
    const Request request{
        .prompt_token_ids = expected["prompt"].get<std::vector<TokenId>>(),
        .sampling = {.max_tokens = static_cast<int>(output.size()),
                     .temperature = 0,
                     .ignore_eos = true,
                     .allowed_token_ids = each["allowed"].get<std::vector<TokenId>>()}};
    // The second case is repeated, so that both the target and the head start from their caches.
    const auto [tokens, proposals] = record_proposals(options, request, ++num_runs);
    ASSERT_EQ(tokens, output);
    for (const std::vector<Proposal>& draft : proposals) {
      for (std::size_t depth = 0; depth < draft.size(); ++depth, ++num_compared) {
        const int step = draft.front().index - 1;
        SCOPED_TRACE(fmt::format("case {}, step {}, depth {}", num_runs, step, depth));
        ASSERT_EQ(draft[depth].token.token_id, each["drafts"][step][depth].get<TokenId>());
        EXPECT_NEAR(draft[depth].token.logprob, each["logprobs"][step][depth].get<float>(), 1e-3);
      }
    }
  }
  EXPECT_GT(num_compared, 35);
}

INSTANTIATE_TEST_SUITE_P(Of, DraftHead,
                         ::testing::Values("mtp-qwen3.5-text", "mtp-qwen3.5-moe", "mtp-qwen3-next",
                                           "mtp-deepseek-v3", "mtp-glm4-moe", "eagle3-safeailab",
                                           "eagle3-speculators", "eagle3-input-norm",
                                           "eagle3-qwen3-layer"),
                         [](const auto& head) { return name_of({head.param.c_str()}); });

}  // namespace
}  // namespace graft::test
