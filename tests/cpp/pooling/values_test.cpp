// What decoders give as embedders, classifiers and rerankers, against transformers, PEFT and
// sentence-transformers.

#include <cmath>
#include <numeric>

#include "pooling/pooling_cases.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pair;
using ::testing::Pointwise;

std::vector<std::string> all_pooling_cases() {
  std::vector<std::string> names;
  for (const Json& entry : pooling_fixture()["cases"]) names.push_back(entry["name"]);
  return names;
}

class PooledValues : public ::testing::TestWithParam<std::string> {};

TEST_P(PooledValues, MatchInFloat32) {
  const PoolingCase one(GetParam());
  EngineOptions options = one.options();
  options.dtype = "float32";
  const Output output = run_cold(options, one.request(), one.adapter());
  EXPECT_EQ(output.finish_reason, FinishReason::kStop) << output.error;
  EXPECT_THAT(output.values, Pointwise(FloatNear(1e-4F), one.expected()));
}

INSTANTIATE_TEST_SUITE_P(Of, PooledValues, ::testing::ValuesIn(all_pooling_cases()), as_test_name);

class TunedPooledValues : public ::testing::TestWithParam<std::string> {};

TEST_P(TunedPooledValues, PointTheSameWay) {
  const PoolingCase one(GetParam());
  const std::vector<float> values = run_cold(one.options(), one.request(), one.adapter()).values;
  const std::vector<float> expected = one.expected();
  ASSERT_EQ(values.size(), expected.size());
  const auto dot = [](const auto& a, const auto& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  EXPECT_GT(dot(values, expected) / std::sqrt(dot(values, values) * dot(expected, expected)),
            0.999);
}

INSTANTIATE_TEST_SUITE_P(Of, TunedPooledValues,
                         ::testing::Values("all modes", "own-modules", "five-tags on head",
                                           "qwen3.5-awq bare", "reward of tokens", "label tokens"),
                         as_test_name);

TEST(PoolingInfo, FollowsTheFilesOfSentenceTransformers) {
  const PoolingCase one("old layout");
  const Engine engine(one.options());
  const EngineInfo& info = engine.info();
  EXPECT_THAT(info.tasks, ElementsAre(Task::kEmbed, Task::kTokenEmbed));
  EXPECT_EQ(info.max_model_len, 48);
  EXPECT_EQ(info.pooling.embedding_size, 20);
  EXPECT_THAT(info.pooling.modes, ElementsAre("lasttoken"));
  EXPECT_TRUE(info.pooling.normalizes && info.pooling.do_lower_case &&
              info.pooling.includes_prompt);
  EXPECT_THAT(info.pooling.prompts,
              ElementsAre(Pair("document", ""), Pair("query", "Instruct: find it\nQuery:")));
  EXPECT_FALSE(Engine(PoolingCase("all modes").options()).info().pooling.includes_prompt);
}

TEST(PoolingInfo, TheLongestInputMayComeFromTheTokenizerOrAnOption) {
  const PoolingCase one("embeddinggemma");
  one.folder().patch_json("tokenizer_config.json", R"({"model_max_length": 40})");
  EngineOptions options = one.options();
  EXPECT_EQ(Engine(options).info().max_model_len, 40);
  options.max_model_len = 100;
  EXPECT_EQ(Engine(options).info().max_model_len, 100);
  options.max_model_len = 2000;
  options.allow_long_max_model_len = true;
  EXPECT_THAT([&] { Engine{options}; }, throws_with<OptionError>("1024 positions"));
}

TEST(PoolingInfo, AnEmbedderHoldsNoHeadAndABidirectionalOneNoCache) {
  const PoolingCase converted("converted");
  const Engine embedder(converted.options());
  EXPECT_THAT(embedder.info().notes,
              ::testing::Contains(::testing::HasSubstr("Skipped 'lm_head.weight'")));
  const Engine gemma(PoolingCase("embeddinggemma").options());
  EXPECT_TRUE(gemma.info().pooling.is_bidirectional);
  EXPECT_EQ(gemma.info().kv_cache_bytes, 0U);
}

TEST(PoolingInfo, AnAdapterHasItsOwnTasksAndLabels) {
  const PoolingCase one("two-labels on head");
  one.folder().patch_json("config.json", R"({"id2label": {"2": "c", "0": "a", "1": "b"}})");
  const Engine engine(one.options());
  EXPECT_THAT(engine.info().pooling.labels, ElementsAre("a", "b", "c"));
  EXPECT_THAT(engine.load_adapter(fixture("adapters/qwen3-r4"))->info().pooling.labels,
              ElementsAre("a", "b", "c"));
  const TempFolder named("pooling/adapters/two-labels");
  EXPECT_THAT(engine.load_adapter(named.path())->info().pooling.labels, ElementsAre("", ""));
  named.write("config.json", R"({"id2label": {"0": "x", "1": "y"}, "problem_type": "regression"})");
  const AdapterInfo info = engine.load_adapter(named.path())->info();
  EXPECT_THAT(info.pooling.labels, ElementsAre("x", "y"));
  EXPECT_EQ(info.pooling.activation, "identity");
  EXPECT_THAT(engine.load_adapter(fixture("pooling/adapters/five-tags"))->info().tasks,
              ElementsAre(Task::kTokenClassify));
}

TEST(PoolerConfig, ScalesLogitsBeforeTheActivation) {
  const PoolingCase one("reward");
  EngineOptions options = one.options();
  options.dtype = "float32";
  options.pooler_config = R"({"logit_mean": 0.25, "logit_sigma": 2, "use_activation": true})";
  const float logit = (one.expected().front() - 0.25F) / 2;
  const Output output = run_cold(options, one.request());
  EXPECT_THAT(output.label_logits, ElementsAre(FloatNear(logit, 1e-4F)));
  EXPECT_THAT(output.values, ElementsAre(FloatNear(1 / (1 + std::exp(-logit)), 1e-4F)));
}

TEST(PoolerConfig, AnInputWithoutTheStepTagHasNoRows) {
  const PoolingCase one("process reward");
  EngineOptions options = one.options();
  options.pooler_config = R"({"returned_token_ids": [1]})";
  const Output output = run_cold(options, one.request());
  EXPECT_EQ(output.finish_reason, FinishReason::kStop);
  EXPECT_TRUE(output.values.empty());
  EXPECT_EQ(output.num_values_per_row, 1);
}

}  // namespace
}  // namespace graft::test
