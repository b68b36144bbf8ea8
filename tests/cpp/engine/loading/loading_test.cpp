#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "engine/loading/memory_plan.h"
#include "support/engines.h"

namespace graft::test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

class LoadingTest : public ::testing::Test {
 protected:
  [[nodiscard]] EngineOptions options() const { return options_for(model_.path()); }
  [[nodiscard]] auto load() const {
    return [this] { const Engine engine(options()); };
  }

  void add(const StoredTensor& tensor) const {
    model_.edit_tensors("model.safetensors", [&](auto& tensors) { tensors.push_back(tensor); });
  }
  void remove(const std::string& name) const {
    model_.edit_tensors("model.safetensors", [&](auto& tensors) {
      ASSERT_EQ(std::erase_if(tensors, [&](const StoredTensor& t) { return t.name == name; }), 1);
    });
  }

  TempFolder model_{"models/llama"};
};

TEST_F(LoadingTest, OverridesPatchTheConfig) {
  EngineOptions patched = options();
  patched.hf_overrides = R"({"max_position_embeddings": 48})";
  EXPECT_EQ(Engine(patched).info().max_model_len, 48);
}

TEST_F(LoadingTest, RanksWithoutMpiGiveTheCommandThatInstallsIt) {
  EngineOptions split = options();
  split.tensor_parallel_size = 2;
  const std::string path = std::getenv("PATH");
  setenv("PATH", model_.path().c_str(), 1);
  EXPECT_THAT([&] { const Engine engine(split); }, throws_with<OptionError>("apt-get install"));
  setenv("PATH", path.c_str(), 1);
}

TEST(Families, AConfigThatCannotBeHonouredNamesItsKey) {
  const std::vector<std::tuple<std::string, const char*, const char*>> cases = {
      {"qwen3-moe", R"({"num_experts_per_tok": 999})", "num_experts_per_tok"},
      {"qwen3.5-text", R"({"linear_num_key_heads": 7})", "linear_num_key_heads"},
      {"qwen3.5-text", R"({"rope_parameters": {"mrope_section": [1]}})", "mrope_section"},
      {"qwen3.5-text", R"({"layer_types": ["full_attention"]})", "layer_types"},
      {"llama4-text", R"({"no_rope_layers": [1]})", "no_rope_layers"},
      {"gemma2", R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
      {"gemma3-text", R"({"final_logit_softcapping": 0})", "final_logit_softcapping"},
      {"gemma4", R"({"text_config": {"use_bidirectional_attention": "all"}})", "must be causal"},
      {"gemma4", R"({"text_config": {"num_kv_shared_layers": 99}})", "num_kv_shared_layers"},
      {"gemma4", R"({"text_config": {"vocab_size_per_layer_input": 8}})", "below vocab_size"},
      {"gemma4", R"({"text_config": {"per_layer_config": {"0": {"sliding_window": 4}}}})",
       "cannot differ by layer"},
      {"gpt-oss", R"({"swiglu_alpha": 1.1})", "swiglu_alpha"},
      {"glm4-moe", R"({"n_group": 4})", "n_group"},
      {"glm4-moe", R"({"scoring_func": "softmax"})", "scoring_func"},
      {"phi3", R"({"rope_parameters": {"long_factor": [1]}})", "long_factor"},
      {"smollm3", R"({"no_rope_layers": [1]})", "no_rope_layers"},
      {"internvl-chat", R"({"llm_config": {"model_type": "internlm2"}})", "internlm2"},
  };
  for (const auto& [model, patch, words] : cases) {
    const TempFolder folder("models/" + model);
    folder.patch_json("config.json", patch);
    EXPECT_THAT([&] { const Engine engine(options_for(folder.path())); },
                throws_with<CheckpointError>(words))
        << patch;
  }
}

TEST_F(LoadingTest, AnUnknownChoiceNamesItsFlag) {
  for (const auto& bad : {std::pair(&EngineOptions::scheduling_policy, "--scheduling-policy"),
                          std::pair(&EngineOptions::logprobs_mode, "--logprobs-mode"),
                          std::pair(&EngineOptions::hf_overrides, "--hf-overrides"),
                          std::pair(&EngineOptions::expert_lora_layout, "--expert-lora-layout")}) {
    EngineOptions wrong = options();
    wrong.*bad.first = "other";
    EXPECT_THAT([&] { const Engine engine(wrong); }, throws_with<OptionError>(bad.second));
  }
}

TEST_F(LoadingTest, AMissingTensorIsNamed) {
  for (const char* name : {"model.layers.1.mlp.up_proj.weight", "model.norm.weight"}) {
    remove(name);
    EXPECT_THAT(load(), throws_with<CheckpointError>(name, "missing"));
  }
}

TEST_F(LoadingTest, ATensorThatNothingUsesIsNamed) {
  model_.patch_json("config.json", R"({"num_hidden_layers": 1})");
  EXPECT_THAT(load(), throws_with<CheckpointError>("model.safetensors", "model.layers.1."));
}

TEST_F(LoadingTest, AnUndeclaredBiasIsSkippedOnlyIfItIsZero) {
  const std::string name = "model.layers.0.self_attn.o_proj.bias";
  add(make_tensor(name, DType::kF32, {128}, std::vector<float>(128)));
  add(make_tensor("model.layers.0.self_attn.rotary_emb.inv_freq", DType::kF32, {1},
                  std::vector{1.0F}));
  const auto notes = Engine(options()).info().notes;
  EXPECT_THAT(notes, Contains(HasSubstr("Skipped '" + name)));
  EXPECT_THAT(notes, Contains(HasSubstr("inv_freq")));
  remove(name);
  add(make_tensor(name, DType::kF32, {128}, std::vector<float>(128, 0.5F)));
  EXPECT_THAT(load(), throws_with<CheckpointError>(name));
}

TEST_F(LoadingTest, ANonFiniteWeightIsNamed) {
  const std::string name = "model.layers.0.self_attn.q_proj.weight";
  std::vector<std::uint16_t> values(std::size_t{128} * 128);
  values.back() = 0x7FC0;
  remove(name);
  add(make_tensor(name, DType::kBF16, {128, 128}, values));
  EXPECT_THAT(load(), throws_with<CheckpointError>(name, "NaN"));
}

TEST_F(LoadingTest, WithNoStoredHeadTheConfigMustTieIt) {
  remove("lm_head.weight");
  EXPECT_THAT(load(), throws_with<CheckpointError>("lm_head.weight", "tie_word_embeddings"));
  model_.patch_json("config.json", R"({"tie_word_embeddings": true})");
  EXPECT_NO_THROW(load()());
}

TEST_F(LoadingTest, AConfigThatCannotBeHonouredNamesItsKeyOrTensor) {
  const std::string sound = model_.read("config.json");
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"model_type": "falcon"})", "falcon"},
      {R"({"hidden_act": "mish"})", "hidden_act"},
      {R"({"hidden_size": "128"})", "hidden_size"},
      {R"({"num_attention_heads": 0})", "num_attention_heads"},
      {R"({"num_key_value_heads": 3})", "num_key_value_heads"},
      {R"({"intermediate_size": 512})", "mlp.gate_proj.weight"},
      {R"({"attention_bias": true})", "q_proj.bias"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"rope_scaling": {"rope_type": "xpos"}})", "xpos"},
      {R"({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}})", "short_factor"},
      {R"({"rope_scaling": {"rope_type": "linear", "factor": 0}})", "rope_scaling.factor"},
      {R"({"model_type": "qwen2", "layer_types": ["full_attention"]})", "layer_types"},
  };
  for (const auto& [patch, word] : cases) {
    model_.write("config.json", sound);
    model_.patch_json("config.json", patch);
    EXPECT_THAT(load(), throws_with<CheckpointError>(word)) << patch;
  }
}

TEST_F(LoadingTest, AssumedValuesAreReported) {
  model_.patch_json("config.json", R"({"rms_norm_eps": null})");
  EXPECT_THAT(Engine(options()).info().notes, Contains(HasSubstr("rms_norm_eps = 1e-06")));
}

TEST_F(LoadingTest, GenerationStopsOnEveryIdThatGenerationConfigLists) {
  model_.write("generation_config.json", "\xEF\xBB\xBF{\"eos_token_id\": [70, 71]}\r\n");
  Engine engine(options());
  for (const TokenId id : {70, 71}) {
    const Request request{{5, 6}, {.temperature = 0, .logit_bias = {{id, 100.0F}}}};
    const Output output = engine.generate({request}).front();
    EXPECT_EQ(output.token_ids, std::vector{id});
    EXPECT_EQ(output.finish_reason, FinishReason::kStop);
  }
}

TEST_F(LoadingTest, AFolderThatIsNoModelSaysWhatItIs) {
  EXPECT_THAT([] { Engine(options_for(fixture("adapters/llama-r8"))); },
              throws_with<CheckpointError>("--lora-modules"));
  std::filesystem::rename(model_.path() / "model.safetensors", model_.path() / "weights.pth");
  EXPECT_THAT(load(), throws_with<CheckpointError>("weights.pth", "safetensors"));
}

TEST_F(LoadingTest, ABadOptionNamesItsFlag) {
  const auto with = [&](auto member, auto value) {
    return [=, this] {
      EngineOptions changed = options();
      changed.*member = value;
      const Engine engine(changed);
    };
  };
  EXPECT_THAT(with(&EngineOptions::dtype, "int3"), throws_with<OptionError>("--dtype", "int3"));
  EXPECT_THAT(with(&EngineOptions::kv_cache_dtype, "nvfp4"),
              throws_with<OptionError>("--kv-cache-dtype"));
  EXPECT_THAT(with(&EngineOptions::max_num_seqs, 0), throws_with<OptionError>("--max-num-seqs"));
  EXPECT_THAT(with(&EngineOptions::max_model_len, 5000), throws_with<OptionError>("5000", "1024"));
}

TEST(Int8Rounding, AppliesOnlyToQuantizedWeightsAndCanBeTurnedOff) {
  const auto answers_differ = [](const char* model, const char* quantization) {
    EngineOptions options = options_for(model);
    options.quantization = quantization;
    const Output rounded = run_cold(options, make_request(20, 2));
    options.int8_rounding = false;
    return !same_answer(rounded, run_cold(options, make_request(20, 2)));
  };
  EXPECT_FALSE(answers_differ("llama", ""));
  EXPECT_TRUE(answers_differ("llama", "int8"));
  EXPECT_TRUE(answers_differ("llama-awq", ""));
}

constexpr std::size_t kMiB = std::size_t{1} << 20;
// A 4 GiB container, with 2 GiB left for a cache of 1 MiB blocks, and a model of 131072 positions.
const MemoryFacts kContainer{4096 * kMiB, 1800 * kMiB, 248 * kMiB, {{{{}, kMiB}}}, 131072, 256};

MemoryFacts container_with(CacheCosts cache) {
  MemoryFacts facts = kContainer;
  facts.cache = std::move(cache);
  return facts;
}

TEST(MemoryPlan, TheCacheFitsTheLimitAndTheDefaultLengthFitsTheCache) {
  const MemoryPlan plan = plan_memory({}, kContainer);
  EXPECT_EQ(plan.cache.groups[0].num_blocks, 1024);
  EXPECT_EQ(plan.max_model_len, 1024 * 16);
  EXPECT_THAT(plan.warning.value_or(""), HasSubstr("131072"));
}

TEST(MemoryPlan, ALengthThatWasAskedForIsMetOrRefusedWithTheFigures) {
  EXPECT_EQ(plan_memory({.max_model_len = 24000}, kContainer).cache.groups[0].num_blocks, 1500);
  EXPECT_THAT([] { plan_memory({.max_model_len = 40000}, kContainer); },
              throws_with<OptionError>("40000 tokens", "2.44 GiB", "4.00 GiB", "--max-model-len"));
}

TEST(MemoryPlan, NoMoreIsSetAsideThanAllSequencesCanUse) {
  const MemoryPlan plan = plan_memory({.max_model_len = 160, .max_num_seqs = 4}, kContainer);
  EXPECT_EQ(plan.cache.groups[0].num_blocks, 40);
  EXPECT_FALSE(plan.warning);
}

TEST(MemoryPlan, LayersWithAWindowLeaveTheMemoryToThoseWithout) {
  const MemoryPlan plan =
      plan_memory({}, container_with({{{{}, kMiB / 8}, {{.window = 512}, kMiB * 7 / 8}}}));
  // 512 + 256 tokens lie in at most 49 blocks, which leaves 981.125 of the 1024 MiB.
  EXPECT_EQ(plan.cache.groups[1].num_blocks, 49);
  EXPECT_EQ(plan.max_model_len, 7849 * 16);
  EXPECT_EQ(plan.cache_bytes, 1024 * kMiB);
}

TEST(MemoryPlan, StatesTakeHalfOfTheCacheUnlessTheLengthWasAskedFor) {
  const MemoryFacts facts = container_with({{{{}, kMiB}}, 16 * kMiB});
  const MemoryPlan plan = plan_memory({}, facts);
  EXPECT_EQ(plan.cache.num_slots, 32);
  EXPECT_EQ(plan.max_num_seqs, 24);
  EXPECT_EQ(plan.max_model_len, 512 * 16);
  EXPECT_EQ(plan_memory({.enable_prefix_caching = false}, facts).max_num_seqs, 32);
  EXPECT_EQ(plan_memory({.max_num_seqs = 1}, facts).cache.num_slots, 18);
  EXPECT_EQ(plan_memory({.max_model_len = 24000}, facts).max_num_seqs, 1);
  EXPECT_THROW(plan_memory({.kv_cache_memory_bytes = 31 * kMiB}, facts), OptionError);
}

TEST(MemoryPlan, ALengthBeyondTheConfigsIsRefusedUnlessAllowed) {
  const MemoryFacts facts = container_with({{{{}, 1024}}});
  EngineOptions options{.max_model_len = 200000};
  EXPECT_THAT([&] { plan_memory(options, facts); }, throws_with<OptionError>("131072 positions"));
  options.allow_long_max_model_len = true;
  EXPECT_EQ(plan_memory(options, facts).max_model_len, 200000);
  EXPECT_TRUE(plan_memory(options, facts).warning);
}

TEST(MemoryPlan, ACacheLargerThanMemoryOrSmallerThanABlockIsRefused) {
  EXPECT_THAT([] { plan_memory({.kv_cache_memory_bytes = 3000 * kMiB}, kContainer); },
              throws_with<OptionError>("--kv-cache-memory-bytes", "2.00 GiB"));
  EXPECT_THROW(plan_memory({.kv_cache_memory_bytes = 100}, kContainer), OptionError);
}

}  // namespace
}  // namespace graft::test
