#include "pooling/pooling_cases.h"

namespace graft::test {
namespace {

TEST(PoolingRefusals, ARequestMustFitTheModel) {
  const PoolingCase one("old layout");
  one.folder().patch_json("config.json", R"({"matryoshka_dimensions": [8, 20]})");
  Engine engine(one.options());
  const auto expect_refusal = [&](const char* words, const std::function<void(Request&)>& change) {
    Request request = one.request();
    change(request);
    EXPECT_THAT([&] { engine.submit({request}); }, throws_with<RequestError>(words));
  };
  expect_refusal("cannot generate; its tasks are: embed, token_embed",
                 [](Request& r) { r.task = Task::kGenerate; });
  expect_refusal("classification head", [](Request& r) { r.task = Task::kClassify; });
  expect_refusal("49 tokens", [](Request& r) { r.prompt_token_ids.resize(49); });
  expect_refusal("empty", [](Request& r) { r.prompt_token_ids.clear(); });
  expect_refusal("1 to 20", [](Request& r) { r.pooling.dimensions = 21; });
  expect_refusal("trained for 8, 20", [](Request& r) { r.pooling.dimensions = 9; });
  expect_refusal("token_type_ids has 1 ", [](Request& r) { r.token_type_ids = {0}; });
  expect_refusal("num_skipped_tokens", [](Request& r) { r.pooling.num_skipped_tokens = 29; });
  expect_refusal("is_constrained", [](Request& r) { r.is_constrained = true; });
  EXPECT_EQ(engine.generate({pooling_request(Task::kEmbed, 48)}).front().values.size(), 20U);
  EXPECT_THAT([] { run_cold(options_for("qwen3"), pooling_request(Task::kEmbed, 3)); },
              throws_with<RequestError>("--convert embed"));
}

TEST(PoolingRefusals, FilesThatGraftCannotHonourAreNamed) {
  struct Damage {
    const char* file;
    const char* patch;
    const char* words;
  };
  const std::vector<Damage> damages = {
      {"modules.json", R"([{"path": "", "type": "sentence_transformers.models.Router"}])",
       "'sentence_transformers.models.Router'"},
      {"modules.json", R"([{"path": "", "type": "sentence_transformers.models.Transformer"},
                           {"path": "2_Dense", "type": "pylate.models.Dense.Dense"}])",
       "'pylate.models.Dense.Dense'"},
      {"modules.json", R"([{"path": "", "type": "sentence_transformers.models.Transformer"},
                           {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}])",
       "'2_Dense' at its place"},
      {"modules.json",
       R"([{"path": "../other", "type": "sentence_transformers.models.Transformer"}])",
       "leaves the model's folder"},
      {"modules.json", R"([7])", "list of modules"},
      {"1_Pooling/config.json", R"({"pooling_mode": "median"})", "'median'"},
      {"2_Dense/config.json", R"({"in_features": 64})", "gives 32 values"},
      {"2_Dense/config.json", R"({"out_features": 21})", "linear.weight"},
      {"2_Dense/config.json", R"({"bias": false})", "linear.bias"},
      {"2_Dense/config.json", R"({"activation_function": "torch.nn.Mish"})", "'torch.nn.Mish'"},
      {"2_Dense/config.json", R"({"module_input_name": "token_embeddings"})", "module_input_name"},
      {"sentence_bert_config.json", R"({"transformer_task": "fill-mask"})", "'fill-mask'"},
      {"config_sentence_transformers.json", R"({"default_prompt_name": "passage"})", "'passage'"},
  };
  for (const auto& [file, patch, words] : damages) {
    const PoolingCase one("old layout");
    one.folder().patch_json(file, patch);
    EXPECT_THAT([&] { Engine{one.options()}; }, throws_with<CheckpointError>(words));
  }
}

TEST(PoolingRefusals, AConfigMustFitItsHead) {
  const std::vector<std::pair<const char*, const char*>> patches = {
      {R"({"id2label": {"0": "a", "1": "b"}})", "keys 0 to 2"},
      {R"({"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": true})",
       "'architectures'"},
      {R"({"sbert_ce_default_activation_function": "my.Own"})", "'my.Own'"},
      {R"({"classifier_from_token": ["n", "yes!"], "tie_word_embeddings": true})", "number 2"},
      {R"({"classifier_from_token": ["n", "y"], "tie_word_embeddings": true})",
       "from_2_way_softmax"},
  };
  for (const auto& [patch, words] : patches) {
    const PoolingCase one("qwen3 sequences");
    one.folder().patch_json("config.json", patch);
    EXPECT_THAT([&] { Engine{one.options()}; }, throws_with<CheckpointError>(words));
  }
  const PoolingCase bare("qwen3 bare");
  bare.folder().patch_json("config.json", R"({"architectures": ["Qwen3ForTokenClassification"]})");
  EXPECT_THAT([&] { Engine{bare.options()}; },
              throws_with<CheckpointError>("'score.weight' is missing"));
  const PoolingCase hybrid("lfm2 bare");
  hybrid.folder().patch_json("config.json", R"({"is_causal": false})");
  EXPECT_THAT([&] { Engine{hybrid.options()}; }, throws_with<CheckpointError>("is_causal"));
}

TEST(PoolingRefusals, OptionsMustFitTheModel) {
  const auto expect_refusal = [](const char* name, std::string EngineOptions::*option,
                                 const char* value, const char* words) {
    const PoolingCase one(name);
    EngineOptions options = one.options();
    options.*option = value;
    EXPECT_THAT([&] { Engine{options}; }, throws_with<OptionError>(words));
  };
  expect_refusal("embeddinggemma", &EngineOptions::runner, "generate", "bidirectional");
  expect_refusal("qwen3 sequences", &EngineOptions::runner, "generate", "names a classifier");
  expect_refusal("converted", &EngineOptions::runner, "generate", "contradicts");
  expect_refusal("converted", &EngineOptions::convert, "reward", "--convert is 'reward'");
  const auto config = &EngineOptions::pooler_config;
  expect_refusal("two-labels on lm", config, R"({"pooling_type": "MEAN"})", "--runner pooling");
  expect_refusal("converted", config, R"({"pooling_type": "SUM"})", "'SUM'");
  expect_refusal("converted", config, R"({"enable_chunked_processing": true})",
                 "enable_chunked_processing");
  expect_refusal("converted", config, R"({"dimensions": 129})", "dimensions");
  expect_refusal("converted", config, R"({"task": "classify"})", "lacks");
  expect_refusal("converted", config, "[]", "--pooler-config");
  expect_refusal("reward", config, R"({"logit_sigma": 0})", "logit_sigma");
}

TEST(PoolingRefusals, ConvertClassifyOnALanguageModelLeavesTheHeadsToAdapters) {
  const PoolingCase one("two-labels on lm");
  EngineOptions options = one.options();
  options.convert = "classify";
  options.dtype = "float32";
  EXPECT_THAT([&] { run_cold(options, one.request()); },
              throws_with<RequestError>("classification head"));
  EXPECT_THAT(run_cold(options, one.request(), one.adapter()).values,
              ::testing::Pointwise(::testing::FloatNear(1e-4F), one.expected()));
  EXPECT_EQ(run_cold(options, make_request(5, 3)).token_ids.size(), 3);
}

TEST(PoolingRefusals, AMixsMembersMustPoolAlike) {
  const PoolingCase one("own-modules");
  Engine engine(one.options());
  const MixMember same{fixture("pooling/adapters/same-modules")};
  EXPECT_THAT(
      [&] {
        std::ignore = engine.load_mix({same, {one.adapter()}});
      },
      throws_with<AdapterError>("pool differently"));
  Request request = one.request();
  request.adapter = engine.load_mix({{one.adapter()}});
  EXPECT_EQ(engine.generate({request}).front().values,
            run_cold(one.options(), one.request(), one.adapter()).values);
}

TEST(AdaptersHeads, ALayerThatNeitherHasMattersOnlyToAClassifier) {
  const TempFolder model("encoders/models/bert");
  model.edit_tensors("model.safetensors", [](std::vector<StoredTensor>& tensors) {
    std::erase_if(tensors,
                  [](const StoredTensor& each) { return each.name.starts_with("pooler."); });
  });
  const Engine engine(options_for(model.path()));
  EXPECT_THAT([&] { std::ignore = engine.load_adapter(fixture("encoders/adapters/bert-seq")); },
              throws_with<AdapterError>("pooler.dense"));
  const TempFolder embedder("encoders/adapters/bert-embed");
  embedder.edit_tensors("adapter_model.safetensors", [](std::vector<StoredTensor>& tensors) {
    std::erase_if(tensors, [](const StoredTensor& each) {
      return each.name.find("pooler.") != std::string::npos;
    });
    tensors.emplace_back(StoredTensor(tensors.front())).name =
        "base_model.model.pooler.dense.lora_A.weight";
  });
  EXPECT_THAT(engine.load_adapter(embedder.path())->info().warnings,
              ::testing::Contains(::testing::HasSubstr("'pooler.dense' have no effect")));
}

TEST(SentenceFiles, TheTransformerMayHaveAFolderOfItsOwn) {
  const PoolingCase one("old layout");
  const std::vector<float> expected = run_cold(one.options(), one.request()).values;
  const std::filesystem::path& root = one.folder().path();
  std::filesystem::create_directory(root / "0_Transformer");
  for (const char* file : {"config.json", "model.safetensors", "sentence_bert_config.json"}) {
    std::filesystem::rename(root / file, root / "0_Transformer" / file);
  }
  Json modules = Json::parse(one.folder().read("modules.json"));
  modules[0]["path"] = "0_Transformer";
  one.folder().write("modules.json", modules.dump());
  EXPECT_EQ(run_cold(one.options(), one.request()).values, expected);
}

}  // namespace
}  // namespace graft::test
