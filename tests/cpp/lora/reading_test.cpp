#include <random>

#include "checkpoint/model_folder.h"
#include "checkpoint/pickle.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"
#include "lora/peft_cases.h"

namespace graft::test {
namespace {

using namespace std::string_view_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Tensors = std::vector<StoredTensor>;

constexpr std::string_view kLayer0 = "base_model.model.model.layers.0.";

void rename(const TempFolder& folder, std::string_view from, std::string_view to) {
  folder.edit_tensors(kAdapterWeights, [&](Tensors& tensors) {
    for (StoredTensor& tensor : tensors) {
      if (const auto at = tensor.name.find(from); at != std::string::npos)
        tensor.name.replace(at, from.size(), to);
    }
  });
}

void add_tensor(const TempFolder& folder, const std::string& name, const Shape& shape,
                float value) {
  const std::vector<float> values(shape[0] * (shape.size() > 1 ? shape[1] : 1), value);
  folder.edit_tensors(kAdapterWeights, [&](Tensors& tensors) {
    tensors.push_back(make_tensor(name, DType::kF32, shape, values));
  });
}

void remove_tensors(const TempFolder& folder, std::string_view part) {
  folder.edit_tensors(kAdapterWeights, [&](Tensors& tensors) {
    std::erase_if(tensors, [&](const StoredTensor& tensor) {
      return tensor.name.find(part) != std::string::npos;
    });
  });
}

// Adds a model's module to the adapter file, named as PEFT saves a LoRA module's base_layer.
void add_base_layer(const TempFolder& folder, const std::string& model, const std::string& module) {
  folder.edit_tensors(kAdapterWeights, [&](Tensors& tensors) {
    for (StoredTensor& tensor : map_model_tensors(fixture("models") / model)) {
      if (!tensor.name.starts_with(module + ".")) continue;
      tensor.name = fmt::format("base_model.model.{}.base_layer{}", module,
                                tensor.name.substr(module.size()));
      tensors.push_back(tensor);
    }
  });
}

class AdapterFiles : public ::testing::Test {
 protected:
  [[nodiscard]] AdapterInfo load(const std::filesystem::path& folder) const {
    return engine_.load_adapter(folder)->info();
  }

  template <class... Words>
  void expect_refusal(const TempFolder& folder, const Words&... words) const {
    EXPECT_THAT([&] { (void)load(folder.path()); }, throws_with<AdapterError>(words...));
  }

  Engine engine_{options_for("llama")};
};

TEST_F(AdapterFiles, EverySpellingOfAKeyMeansTheSame) {
  const std::vector<std::array<std::string_view, 3>> spellings = {
      {"dora", "base_model.model.", ""},
      {"dora", "base_model.model.model.", "base_model.model."},
      {"dora", "model.layers", "model.language_model.layers"},
      {"dora", "base_model.model.", "base_model.model.language_model."},
      {"dora", "base_model.", "module._orig_mod.base_model."},
      {"dora", "self_attn.", "_checkpoint_wrapped_module.self_attn."},
      {"dora", "lora_A.", "lora_A.mine."},
      {"dora", "lora_embedding_B", "lora_embedding_B.default"},
      {"dora", "lora_magnitude_vector", "lora_magnitude_vector.default.weight"},
      {"dora", "lora_magnitude_vector", "lora_magnitude_vector.weight"},
      {"lora-bias", "lora_B.", "lora_B.default."},
      {"tokens", "_delta", "_delta.default"},
      {"saved-modules", "norm.weight", "norm.modules_to_save.default.weight"},
      {"saved-modules", "lm_head.weight", "lm_head.modules_to_save.weight"},
      {"classifier", "score", "classifier"}};
  for (const auto& [adapter, from, to] : spellings) {
    const TempFolder folder(fmt::format("peft/{}", adapter));
    const std::string digest = load(folder.path()).digest;
    const std::string before = folder.read(kAdapterWeights);
    ASSERT_THAT(before, HasSubstr(from));
    rename(folder, from, to);
    EXPECT_EQ(load(folder.path()).digest, digest) << to;
  }
}

TEST_F(AdapterFiles, AKeyThatFitsNothingIsRefusedByName) {
  const std::vector<std::array<std::string_view, 3>> renames = {
      {"layers.1.", "layers.7.", "layers.7."},
      {"model.layers.1.", "decoder.layers.1.", "decoder.layers.1."},
      {"1.self_attn.q_proj", "1.input_layernorm", "input_layernorm.lora_"},
      {"lora_A.weight", "lora_embedding_A", "lora_embedding_A"},
      {"lora_A.weight", "lora_diag", "lora_diag"},
      {"1.self_attn.v_proj", "1.self_attn.o_proj", "has shape"},
      {"model.layers.1.self_attn.v_proj.lora_B", "layers.1.self_attn.v_proj.lora_B",
       "different claims"}};
  for (const auto& [from, to, word] : renames) {
    const TempFolder folder("adapters/llama-qv");
    rename(folder, from, to);
    expect_refusal(folder, kAdapterWeights, std::string(word));
  }
}

TEST_F(AdapterFiles, TwoAdaptersInOneFileAreRefused) {
  const TempFolder folder("adapters/llama-qv");
  rename(folder, "q_proj.lora_A", "q_proj.lora_A.first");
  rename(folder, "v_proj.lora_A", "v_proj.lora_A.second");
  expect_refusal(folder, "'first'", "'second'");
}

TEST_F(AdapterFiles, AConfigThatCannotBeHonouredIsRefusedByField) {
  const std::vector<std::array<std::string_view, 3>> patches = {
      {"dora", R"({"peft_type": "IA3"})", "IA3"},
      {"dora", R"({"peft_type": null})", "MLX"},
      {"dora", R"({"init_lora_weights": "pissa_niter_4"})", "init_lora_weights"},
      {"dora", R"({"init_lora_weights": "astra"})", "init_lora_weights"},
      {"dora", R"({"init_lora_weights": "loftq"})", "init_lora_weights"},
      {"dora", R"({"layer_replication": [[0, 2], [1, 2]]})", "layer_replication"},
      {"dora", R"({"kasa_config": {"beta": 1}})", "kasa_config"},
      {"dora", R"({"arrow_config": {"top_k": 1}})", "arrow_config"},
      {"dora", R"({"alora_invocation_tokens": [1]})", "use_dora"},
      {"dora", R"({"use_dora": false})", "use_dora"},
      {"dora", R"({"r": 0})", "'r'"},
      {"dora", R"({"lora_alpha": 1e300})", "lora_alpha"},
      {"dora", R"({"rank_pattern": {"k_proj": 3}})", "rank_pattern"},
      {"embeddings", R"({"use_dora": true})", "use_dora"},
      {"embeddings", R"({"lora_bias": true})", "lora_bias"},
      {"embeddings", R"({"alora_invocation_tokens": [1]})", "aLoRA"},
      {"embeddings", R"({"trainable_token_indices": [1]})", "trainable_token_indices"},
      {"lora-bias", R"({"lora_bias": false})", "lora_bias"},
      {"tokens", R"({"trainable_token_indices": null})", "trainable_token_indices"},
      {"tokens", R"({"trainable_token_indices": {"lm_head": [5, 384]}})", "token 384"},
      {"tokens", R"({"trainable_token_indices": {"lm_head": [5]}})", "has shape"},
      {"classifier", R"({"alora_invocation_tokens": [1]})", "classifier"},
      {"bdlora", R"({"use_bdlora": {"nblocks": 3}})", "use_bdlora"},
      {"bdlora", R"({"use_bdlora": {"nblocks": 0}})", "nblocks"},
      {"qalora", R"({"qalora_group_size": 0})", "has shape"}};
  for (const auto& [adapter, patch, word] : patches) {
    SCOPED_TRACE(patch);
    const TempFolder folder(fmt::format("peft/{}", adapter));
    folder.patch_json(kAdapterConfig, patch);
    expect_refusal(folder, std::string(word));
  }
}

TEST_F(AdapterFiles, MissingTensorsAreRefused) {
  const std::vector<std::array<std::string_view, 3>> removals = {
      {"dora", "1.mlp.up_proj.lora_B", "lora_B is missing"},
      {"dora", "1.mlp.up_proj.lora_magnitude", "layers.1.mlp.up_proj"},
      {"dora", "", "no tensors"},
      {"added-tokens", "lm_head", "391 tokens and the head with 384"}};
  for (const auto& [adapter, part, word] : removals) {
    const TempFolder folder(fmt::format("peft/{}", adapter));
    remove_tensors(folder, part);
    expect_refusal(folder, std::string(word));
  }
  const TempFolder folder("peft/dora");
  std::filesystem::remove(folder.path() / kAdapterWeights);
  expect_refusal(folder, "no adapter_model.safetensors");
}

TEST_F(AdapterFiles, ANanInAnyTensorIsRefused) {
  for (const std::string name : {"embeddings", "saved-modules", "tokens", "lora-bias", "dora"}) {
    const TempFolder folder("peft/" + name);
    const Tensors all = read_safetensors(FileBytes::read(folder.path() / kAdapterWeights));
    for (std::size_t i = 0; i < all.size(); ++i) {
      Tensors tensors = all;
      const std::vector<std::byte> nans(all[i].bytes.size(), std::byte{0xFF});
      tensors[i].bytes = nans;
      folder.write_tensors(kAdapterWeights, tensors);
      expect_refusal(folder, all[i].name, "NaN");
    }
  }
}

TEST_F(AdapterFiles, WhatMayBeAMistakeIsAWarning) {
  const TempFolder folder("adapters/llama-qv");
  folder.patch_json(
      kAdapterConfig,
      R"({"use_future": true, "task_type": "SEQ_CLS", "modules_to_save": ["lm_head"]})");
  EXPECT_THAT(load(folder.path()).warnings,
              ElementsAre(HasSubstr("use_future"), HasSubstr("'score'"), HasSubstr("lm_head")));
}

TEST_F(AdapterFiles, ABiasThatTheModelLacksMustBeZero) {
  const TempFolder folder("adapters/llama-qv");
  add_tensor(folder, fmt::format("{}self_attn.q_proj.base_layer.bias", kLayer0), {128}, 0);
  EXPECT_EQ(load(folder.path()).digest, load(fixture("adapters/llama-qv")).digest);
  add_tensor(folder, fmt::format("{}mlp.up_proj.bias", kLayer0), {256}, 1);
  expect_refusal(folder, "up_proj.bias", "does not have");
}

TEST(SavedBaseLayers, AreDroppedIfTheyEqualTheModels) {
  for (const std::string model : {"llama", "llama-awq", "llama-gptq", "llama-nf4", "llama-fp8"}) {
    const Engine engine(options_for(model));
    const TempFolder folder("adapters/llama-qv");
    const AdapterInfo bare = engine.load_adapter(folder.path())->info();
    add_base_layer(folder, model, "model.layers.0.self_attn.q_proj");
    add_base_layer(folder, "llama", "lm_head");
    add_base_layer(folder, "llama", "model.embed_tokens");
    const AdapterInfo with_copies = engine.load_adapter(folder.path())->info();
    EXPECT_EQ(with_copies.digest, bare.digest) << model;
    EXPECT_EQ(with_copies.size_bytes, bare.size_bytes) << model;
  }
}

TEST_F(AdapterFiles, PackedTensorsOfAnotherCheckpointAreRefused) {
  const TempFolder folder("adapters/llama-qv");
  add_base_layer(folder, "llama-nf4", "model.layers.0.self_attn.q_proj");
  expect_refusal(folder, "q_proj.base_layer.weight", "quantized base");
}

TEST(StoredHead, FollowsTheEmbeddingOnlyIfItIsTheSameMatrix) {
  const TempFolder same;
  Tensors tensors = map_model_tensors(fixture("models/qwen2"));
  StoredTensor head = tensor_named(tensors, "model.embed_tokens.weight");
  head.name = "lm_head.weight";
  tensors.push_back(head);
  same.write_tensors("model.safetensors", tensors);
  same.write("config.json", TempFolder("models/qwen2").read("config.json"));
  Engine tied(exact_options(same.path()));
  const PeftCase one = peft_cases("tied-tokens").front();
  EXPECT_LT(distance_from_peft(tied, one, tied.load_adapter(one.folder())).largest, kExact);

  const TempFolder other("models/llama");
  other.patch_json("config.json", R"({"tie_word_embeddings": true})");
  const Engine untied(options_for(other.path()));
  const TempFolder adapter("adapters/llama-qv");
  add_base_layer(adapter, "llama", "model.embed_tokens");
  EXPECT_EQ(untied.load_adapter(adapter.path())->info().digest,
            untied.load_adapter(fixture("adapters/llama-qv"))->info().digest);
}

// The int8 rounding of a head shows in every logit, so equal logits mean equal rounding.
TEST(SavedHead, IsRoundedAsTheModelsOwn) {
  const TempFolder folder("adapters/llama-qv");
  add_base_layer(folder, "llama", "lm_head");
  const TempFolder model("models/llama-awq");
  const auto negate_first_value = [](Tensors& tensors) {
    StoredTensor& head = *std::ranges::find_if(
        tensors, [](const StoredTensor& t) { return t.name.find("lm_head") != std::string::npos; });
    std::vector<float> values = head.to_floats();
    values.front() = -values.front();
    head = make_tensor(head.name, DType::kF32, head.shape, values);
  };
  folder.edit_tensors(kAdapterWeights, negate_first_value);
  model.edit_tensors("model.safetensors", negate_first_value);
  EXPECT_TRUE(same_answer(
      run_cold(options_for("llama-awq"), make_request(9, 4), folder.path()),
      run_cold(options_for(model.path()), make_request(9, 4), fixture("adapters/llama-qv"))));
}

Tensors read_torch(std::string_view contents) {
  const auto bytes = std::as_bytes(std::span(contents));
  return read_torch_file(FileBytes::adopt("adapter_model.bin", {bytes.begin(), bytes.end()}));
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

TEST(TorchFile, NamesWhatItWillNotRead) {
  const std::string file = TempFolder("peft/bin").read("adapter_model.bin");
  EXPECT_EQ(read_torch(file).size(), 8);
  const auto refuses = [](const std::string& contents, const char* word) {
    EXPECT_THAT([&] { read_torch(contents); },
                throws_with<CheckpointError>("adapter_model.bin", word));
  };
  refuses(replaced(file, "collections\nOrderedDict", "collections\ndefaultdict"),
          "collections.defaultdict");
  refuses(replaced(file, "little", "bigend"), "big-endian");
  refuses(replaced(file, "BFloat16Storage\n", "DoubleStorage\nq\x7F"), "past the end");
  refuses("\x80\x02}.", "before 1.6");
  refuses(file.substr(0, file.size() / 2), "truncated");
}

TEST(TorchFile, SurvivesDamageAnywhere) {
  const std::string file = TempFolder("peft/bin").read("adapter_model.bin");
  std::mt19937 random(1);
  int num_refused = 0;
  for (int round = 0; round < 3000; ++round) {
    // The pickle is at the start, and the directory at the end.
    std::string damaged = file;
    const std::size_t offset = random() % 1500;
    damaged[round % 2 == 0 ? offset : file.size() - 1 - offset] = static_cast<char>(random());
    try {
      for (const StoredTensor& tensor : read_torch(damaged)) {
        std::int64_t count = 1;
        for (const std::int64_t extent : tensor.shape) count *= extent;
        ASSERT_EQ(tensor.to_floats().size(), count);
      }
    } catch (const CheckpointError&) {
      ++num_refused;
    }
  }
  EXPECT_GT(num_refused, 500);
}

TEST(Pickle, NeedsNoRecursionForDepthOrCycles) {
  const std::string deep = "N" + std::string(300'000, '\x85') + ".";
  EXPECT_EQ(Pickle(std::as_bytes(std::span(deep)), "deep").values().size(), 300'001);
  const Pickle cycle(std::as_bytes(std::span("]q\x01h\x01"
                                             "a."sv)),
                     "cycle");
  EXPECT_THAT(cycle.root().items, ElementsAre(&cycle.root()));
}

}  // namespace
}  // namespace graft::test
