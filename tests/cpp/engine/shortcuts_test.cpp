// Tests the two cases in which a request's rows involve tokens that are not its own: draft tokens,
// and blocks copied from the prefix cache.

#include "engine/speculation/speculative_config.h"
#include "support/engines.h"

namespace graft::test {
namespace {

TEST(SpeculativeConfig, TakesTheDefaultsOfVllm) {
  const std::vector<std::pair<const char*, std::tuple<int, int, int>>> cases = {
      {R"({"method": "ngram", "num_speculative_tokens": 3})", {3, 5, 5}},
      {R"({"model": "[ngram]", "prompt_lookup_max": 4, "prompt_lookup_min": null})", {5, 4, 4}},
      {R"({"method": "ngram_gpu", "prompt_lookup_min": 7})", {5, 7, 7}},
  };
  for (const auto& [text, expected] : cases) {
    const auto [count, least, most] = read_speculative_config(text).lookup.value();
    EXPECT_EQ(std::tuple(count, least, most), expected) << text;
  }
  EXPECT_THAT([] { read_speculative_config("ngram"); }, throws_with<OptionError>("JSON object"));
}

TEST(PromptLookup, FollowsTheLongestMatchAndFindsAnotherWhereThatEnds) {
  PromptLookup lookup({3, 2, 4});
  std::vector<TokenId> tokens = {1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 8, 1, 2, 3};
  const auto guess_after = [&](std::initializer_list<TokenId> more) {
    tokens.insert(tokens.end(), more);
    std::vector<TokenId> guessed;
    for (const DraftToken& draft : lookup.propose(tokens)) guessed.push_back(draft.token);
    return guessed;
  };
  EXPECT_THAT(guess_after({}), ::testing::ElementsAre(4, 5, 6));
  EXPECT_THAT(guess_after({4, 0}), ::testing::IsEmpty());
  EXPECT_THAT(guess_after({6, 7}), ::testing::ElementsAre(9, 2, 3));
  EXPECT_THAT(guess_after({6, 7}), ::testing::ElementsAre(6, 7, 6));
}

TEST(SharedPrefix, IsComputedOnceForEachAdapterWhenItsRequestsArriveTogether) {
  EngineOptions options = options_for("llama-awq");
  options.device_sets_batched_tokens = false;  // a block can be copied only in a later step
  Engine engine(options);
  options.enable_prefix_caching = false;
  Engine uncached(options);
  const auto classify = [](Engine& on) {
    const std::vector<std::shared_ptr<const Adapter>> adapters = {
        on.load_adapter(fixture("adapters/llama-r8")),
        on.load_adapter(fixture("adapters/llama-qv"))};
    std::vector requests(6, make_request(200, 1));
    for (int i = 0; i < 6; ++i) {
      requests[i].prompt_token_ids.resize(260, 300 + i);
      requests[i].adapter = adapters[i % 2];
    }
    return on.generate(requests);
  };
  EXPECT_TRUE(std::ranges::equal(classify(engine), classify(uncached), same_answer));
  EXPECT_EQ(engine.stats().num_computed_tokens, 2 * 200 + 6 * 60);
}

TEST(SharedPrefix, AnOverflowLaterInACopiedBlockFailsOnlyItsOwnRequest) {
  constexpr TokenId kOverflowing = 300;
  const TempFolder model("models/llama");
  model.edit_tensors("model.safetensors", [](std::vector<StoredTensor>& tensors) {
    const auto set_first_column = [&](const char* name, const auto& value_of_row) {
      StoredTensor& tensor = tensor_named(tensors, name);
      std::vector<float> values = tensor.to_floats();
      for (int row = 0; row < tensor.shape[0]; ++row)
        values[row * tensor.shape[1]] = value_of_row(row);
      tensor = make_tensor(name, DType::kF32, tensor.shape, values);
    };
    set_first_column("model.embed_tokens.weight",
                     [](int row) { return row == kOverflowing ? 1.0F : 0.0F; });
    set_first_column("model.layers.0.self_attn.v_proj.weight", [](int /*row*/) { return 6e4F; });
  });
  EngineOptions options = options_for(model.path());
  options.max_num_batched_tokens = 32;
  const Request good = make_request(40, 4);
  Request bad = good;
  bad.prompt_token_ids[25] = kOverflowing;
  const std::vector<Output> outputs = Engine(options).generate({bad, good});
  EXPECT_THAT(outputs[0].error, ::testing::HasSubstr("NaN"));
  EXPECT_TRUE(same_answer(outputs[1], run_cold(options, good)));
}

}  // namespace
}  // namespace graft::test
