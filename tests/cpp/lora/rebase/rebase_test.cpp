#include <random>

#include "checkpoint/model_folder.h"
#include "lora/peft_cases.h"

namespace graft::test {
namespace {

using ::testing::HasSubstr;
using Tensors = std::vector<StoredTensor>;
using Verdict = ChannelScales::Verdict;

constexpr const char* kWeights = "model.safetensors";

// Sets each value of a tensor, if there is one, to change(value, row, col).
template <class Change>
void edit_values(Tensors& tensors, const std::string& name, const Change& change) {
  const auto tensor = std::ranges::find(tensors, name, &StoredTensor::name);
  if (tensor == tensors.end()) return;
  std::vector<float> values = tensor->to_floats();
  const std::size_t cols = values.size() / tensor->shape[0];
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = change(values[i], i / cols, i % cols);
  *tensor = make_tensor(name, DType::kF32, tensor->shape, values);
}

// A float32 copy of a model with the same outputs, and random channel scales in every fold.
class RescaledModel : public TempFolder {
 public:
  explicit RescaledModel(const std::string& model)
      : tensors_(map_model_tensors(fixture("models") / model)) {
    const Config config = Config::read(fixture("models") / model / "config.json");
    const int heads = config.require<int>("num_attention_heads");
    const int head_dim = config.get("head_dim", config.require<int>("hidden_size") / heads);
    const int kv_heads = config.require<int>("num_key_value_heads");
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      if (config.require<std::string>("model_type") == "phi3") {
        fold(layer, "input_layernorm", {"self_attn.qkv_proj"});
        fold(layer, "self_attn.qkv_proj", {"self_attn.o_proj"}, head_dim, heads / kv_heads,
             (heads + kv_heads) * head_dim);
        fold(layer, "post_attention_layernorm", {"mlp.gate_up_proj"});
        fold(layer, "mlp.gate_up_proj", {"mlp.down_proj"}, 1, 1,
             config.require<int>("intermediate_size"));
        continue;
      }
      fold(layer, "input_layernorm", {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"});
      fold(layer, "self_attn.v_proj", {"self_attn.o_proj"}, head_dim, heads / kv_heads);
      fold(layer, "post_attention_layernorm", {"mlp.gate_proj", "mlp.up_proj"});
      fold(layer, "mlp.up_proj", {"mlp.down_proj"});
    }
    write("config.json", config.json().dump());
    write_tensors(kWeights, tensors_);
  }

  std::map<std::string, std::vector<float>> scales;

 private:
  // Divides the source's rows from `first_row` on, and multiplies the targets' columns.
  void fold(const std::string& layer, const std::string& source,
            const std::vector<std::string>& targets, int head_dim = 1, int repeats = 1,
            std::size_t first_row = 0) {
    std::vector<float>& s = scales[layer + source];
    s.resize(tensor_named(tensors_, layer + source + ".weight").shape[0] - first_row);
    for (float& value : s) value = std::exp2(static_cast<float>(random_() % 4001) / 1000 - 2);
    for (const char* parameter : {".weight", ".bias"}) {
      edit_values(tensors_, layer + source + parameter, [&](float value, auto row, auto) {
        return row < first_row ? value : value / s[row - first_row];
      });
    }
    for (const std::string& target : targets) {
      edit_values(tensors_, layer + target + ".weight", [&](float value, auto, auto col) {
        const auto kv_head = col / head_dim / repeats;
        return value * s[kv_head * head_dim + col % head_dim];
      });
    }
  }

  Tensors tensors_;
  std::mt19937 random_{1};
};

void expect_moved_adapter_matches_peft(const PeftCase& one, const std::filesystem::path& folder) {
  const RescaledModel model(one.model);
  Engine engine(exact_options(model.path()));
  const ChannelScales scales = engine.fit_channel_scales(fixture("models") / one.model);
  const auto moved = engine.load_adapter(folder, &scales);
  EXPECT_LT(distance_from_peft(engine, one, moved).largest, kExact);
  const double as_stored = distance_from_peft(engine, one, engine.load_adapter(folder)).largest;
  EXPECT_EQ(moved->info().is_moved, as_stored > kExact) << as_stored;

  const TempFolder out;
  engine.write_moved_adapter(folder, scales, out.path(), "served");
  EXPECT_EQ(engine.load_adapter(out.path())->info().digest, moved->info().digest);
  const AdapterInfo again = engine.load_adapter(out.path(), &scales)->info();
  EXPECT_FALSE(again.is_moved);
  EXPECT_EQ(again.digest, moved->info().digest);
  EXPECT_EQ(again.base_model_name, "served");
}

class MovedAdapter : public ::testing::TestWithParam<std::string> {};

TEST_P(MovedAdapter, DoesWhatPeftDidOnTheOriginalAndSoDoesItsExport) {
  const PeftCase one = peft_cases(GetParam()).front();
  expect_moved_adapter_matches_peft(one, one.folder());
}

INSTANTIATE_TEST_SUITE_P(Fixture, MovedAdapter, ::testing::ValuesIn(peft_adapter_names()),
                         as_test_name);

// Only v's rows of qkv_proj and up's rows of gate_up_proj have scales folded into them.
TEST(Rebase, MovesAdaptersOnPartsOfFusedProjections) {
  const Config file = Config::read(fixture("expected/phi3.json"));
  for (const std::string adapter : {"phi3-all", "phi3-dora"}) {
    SCOPED_TRACE(adapter);
    const Json& cases = file.json()["cases"];
    const auto entry = std::find_if(cases.begin(), cases.end(),
                                    [&](const Json& each) { return each["adapter"] == adapter; });
    ASSERT_NE(entry, cases.end());
    const Request request{(*entry)["prompt"], {.max_tokens = 1, .prompt_logprobs = 0}};
    expect_moved_adapter_matches_peft({adapter, "phi3", request, (*entry)["prompt_logprobs"]},
                                      fixture("adapters") / adapter);
  }
}

TEST(Rebase, BringsAnAdapterOnARealAwqCopyCloserToTheOriginal) {
  Engine engine(exact_options("llama-awq"));
  const ChannelScales scales = engine.fit_channel_scales(fixture("models/llama"));
  ASSERT_EQ(scales.verdict, Verdict::kRescaled);
  const PeftCase one = peft_cases("saved-modules").front();
  EXPECT_LT(distance_from_peft(engine, one, engine.load_adapter(one.folder(), &scales)).mean,
            distance_from_peft(engine, one, engine.load_adapter(one.folder())).mean);
}

TEST(Rebase, FindsNoFoldWhereTheQuantizerMadeNone) {
  const std::vector<std::pair<std::string, std::string>> pairs = {
      {"llama-gptq", "llama"},  {"llama-nf4", "llama"},     {"llama-fp8", "llama"},
      {"llama-nvfp4", "llama"}, {"llama-awq", "llama-awq"}, {"llama-gptq", "llama-nf4"}};
  for (const auto& [served, original] : pairs) {
    const Engine engine(exact_options(served));
    const ChannelScales scales = engine.fit_channel_scales(fixture("models") / original);
    EXPECT_EQ(scales.verdict, Verdict::kUnchanged) << served << ": " << scales.summary;
    const AdapterInfo info = engine.load_adapter(fixture("peft/dora"), &scales)->info();
    EXPECT_EQ(info.digest, engine.load_adapter(fixture("peft/dora"))->info().digest);
    EXPECT_THAT(info.rebase_note, HasSubstr("Not rebased"));
  }
}

TEST(Rebase, KnowsWhichMethodsCanRescale) {
  for (const std::string model : {"llama", "llama-gptq", "llama-nf4", "llama-awq", "llama-nvfp4"}) {
    const Engine engine(exact_options(model));
    EXPECT_EQ(engine.info().may_be_rescaled, model == "llama-awq" || model == "llama-nvfp4")
        << model;
    EXPECT_EQ(engine.info().is_awq, model == "llama-awq");
  }
}

TEST(Rebase, ChangesNothingForAnotherModel) {
  const Engine engine(exact_options("llama-awq"));
  const TempFolder retrained("models/llama");
  retrained.edit_tensors(kWeights, [](Tensors& tensors) {
    std::mt19937 random(1);
    for (const StoredTensor& tensor : Tensors(tensors)) {
      edit_values(tensors, tensor.name,
                  [&](float value, auto, auto) { return random() % 4 == 0 ? -value : value; });
    }
  });
  for (const auto& original : {retrained.path(), fixture("models/qwen2")}) {
    const ChannelScales scales = engine.fit_channel_scales(original);
    EXPECT_EQ(scales.verdict, Verdict::kOtherModel);
    const AdapterInfo info = engine.load_adapter(fixture("peft/dora"), &scales)->info();
    EXPECT_FALSE(info.is_moved);
    EXPECT_THAT(info.rebase_note, HasSubstr("another model"));
  }
}

TEST(Rebase, DoesNotTakeATrainedNormForAFold) {
  const TempFolder tuned("models/llama");
  tuned.edit_tensors(kWeights, [](Tensors& tensors) {
    edit_values(tensors, "model.layers.0.input_layernorm.weight",
                [](float value, auto row, auto) { return row % 2 == 0 ? value * 1.1F : value; });
  });
  EXPECT_EQ(Engine(exact_options("llama-gptq")).fit_channel_scales(tuned.path()).verdict,
            Verdict::kUnchanged);
}

TEST(Rebase, FitsTheScaleOfAZeroNormWeightAndOfClippedColumns) {
  constexpr const char* kNorm = "model.layers.0.input_layernorm";
  constexpr const char* kUp = "model.layers.0.mlp.up_proj";
  const RescaledModel model("llama");
  const TempFolder original("models/llama");
  const auto zero_first = [&](Tensors& tensors) {
    edit_values(tensors, fmt::format("{}.weight", kNorm),
                [](float value, auto row, auto) { return row == 0 ? 0 : value; });
  };
  original.edit_tensors(kWeights, zero_first);
  model.edit_tensors(kWeights, zero_first);
  model.edit_tensors(kWeights, [](Tensors& tensors) {
    const std::string name = "model.layers.0.mlp.down_proj.weight";
    const float limit = std::ranges::max(tensor_named(tensors, name).to_floats()) / 3;
    edit_values(tensors, name,
                [&](float value, auto, auto) { return std::clamp(value, -limit, limit); });
  });
  const ChannelScales scales =
      Engine(exact_options(model.path())).fit_channel_scales(original.path());
  for (const char* name : {kNorm, kUp}) {
    EXPECT_THAT(scales.by_module.at(name),
                ::testing::Pointwise(::testing::FloatNear(0.005F), model.scales.at(name)));
  }
}

TEST(Rebase, NeedsOnlyTheOriginalParts) {
  const Engine engine(exact_options("llama-awq"));
  const TempFolder partial("models/llama");
  partial.edit_tensors(kWeights, [&](Tensors& tensors) {
    Tensors kept;
    for (const OriginalPart& part : engine.original_parts()) {
      StoredTensor& tensor = kept.emplace_back(tensor_named(tensors, part.module + ".weight"));
      tensor.bytes = tensor.bytes.first(tensor.bytes.size() / tensor.shape[0] * part.num_rows);
      tensor.shape[0] = part.num_rows;
      tensor.name.erase(0, std::string_view("model.").size());
    }
    tensors = kept;
  });
  const ChannelScales whole = engine.fit_channel_scales(fixture("models/llama"));
  EXPECT_FALSE(whole.by_module.empty());
  EXPECT_EQ(engine.fit_channel_scales(partial.path()).by_module, whole.by_module);
}

TEST(ScalesFile, ComesBackOnlyWholeAndOnlyForItsCheckpoint) {
  const TempFolder folder("models/llama-awq");
  const auto file = folder.path() / "scales";
  const ChannelScales scales =
      Engine(exact_options("llama-awq")).fit_channel_scales(fixture("models/llama"));
  scales.save(file);
  const Engine engine(options_for(folder.path()));
  const ChannelScales loaded = engine.load_channel_scales(file);
  EXPECT_EQ(loaded.verdict, scales.verdict);
  EXPECT_EQ(loaded.summary, scales.summary);
  EXPECT_EQ(loaded.by_module, scales.by_module);

  const Engine other(options_for("llama-gptq"));
  EXPECT_THAT([&] { (void)other.load_channel_scales(file); },
              throws_with<AdapterError>("another checkpoint"));
  EXPECT_THAT([&] { (void)other.load_adapter(fixture("peft/dora"), &scales); },
              throws_with<AdapterError>("another checkpoint"));
  std::string bytes = folder.read("scales");
  bytes[bytes.size() - 4] ^= 1;
  folder.write("scales", bytes);
  EXPECT_THAT([&] { (void)engine.load_channel_scales(file); },
              throws_with<AdapterError>("damaged"));
  EXPECT_THAT([&] { scales.save(folder.path() / "absent/scales"); },
              throws_with<AdapterError>("absent/scales", "cannot write"));
}

TEST(Rebase, NeverWritesOverItsInput) {
  const Engine engine(exact_options("llama-awq"));
  const ChannelScales scales = engine.fit_channel_scales(fixture("models/llama"));
  const TempFolder folder("peft/dora");
  EXPECT_THAT([&] { engine.write_moved_adapter(folder.path(), scales, folder.path() / ".", ""); },
              throws_with<AdapterError>("overwrite"));
}

}  // namespace
}  // namespace graft::test
