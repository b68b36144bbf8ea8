#include "lora/gguf_adapter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/text.h"
#include "checkpoint/config_sizes.h"
#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/module_names.h"
#include "lora/matrices.h"
#include "lora/peft_adapter.h"

namespace graft {
namespace {

constexpr std::string_view kConvertAgain =
    "Convert the adapter with llama.cpp's convert_lora_to_gguf.py, or serve PEFT's folder.";

void require_lora_file(const GgufFile& file) {
  if (file.settings("general").find<std::string>("type") != "adapter") {
    throw CheckpointError(Fault::kUnsupported, file.name(),
                          fmt::format("{}: its 'general.type' is not adapter, so this is a model "
                                      "or a projector. Give a LoRA adapter's file.",
                                      file.name()));
  }
  const Config adapter = file.settings("adapter");
  if (const auto type = adapter.require<std::string>("type"); type != "lora") {
    adapter.fail(
        "type",
        fmt::format("is '{}', but graft serves only lora. {}", printable(type), kConvertAgain),
        Fault::kUnsupported);
  }
}

// Hugging Face's model_type (first) for a GGUF architecture (second), where the two differ by more
// than punctuation. A wrapper's type stands for its default decoder.
constexpr auto kOtherArchitectures = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"llama", "mistral3"},
    {"mistral", "llama"},
    {"mistral", "mistral3"},
    {"mistral3", "llama"},
    {"ministral3", "llama"},
    {"ministral3", "mistral3"},
    {"mixtral", "llama"},
    {"internvl", "qwen2"},
    {"internvl_chat", "qwen2"},
    {"qwen2_5_vl", "qwen2vl"},
    {"gemma4_unified", "gemma4"},
    {"deepseek_v3", "deepseek2"},
    {"kimi_k2", "deepseek2"},
    {"granitemoehybrid", "granitehybrid"},
    {"granitemoehybrid", "granitemoe"},
    {"granitemoehybrid", "granite"},
    {"nemotron_h", "nemotron_h_moe"},
    {"olmo3", "olmo2"},
});

bool converts_to(std::string_view model_type, std::string_view architecture) {
  if (model_type.ends_with("_text")) model_type.remove_suffix(5);
  const auto unpunctuated = [](std::string_view name) {
    std::string letters(name);
    std::erase_if(letters, [](char c) { return c == '_' || c == '-'; });
    return letters;
  };
  return unpunctuated(model_type) == unpunctuated(architecture) ||
         std::ranges::count(kOtherArchitectures, std::pair(model_type, architecture)) > 0;
}

// The layout by which the converter would have written `model`.
gguf::Layout layout_for(const GgufFile& file, const ModuleTable& model) {
  const Config general = file.settings("general");
  const gguf::Architecture& architecture = gguf::find_architecture(general);
  const Config& whole = model.reader().config();
  const Config nested =
      whole.child("text_config").value_or(whole.child("llm_config").value_or(whole));
  const std::string model_type =
      nested.find<std::string>("model_type").value_or(whole.require<std::string>("model_type"));
  if (!converts_to(model_type, architecture.name)) {
    general.fail("architecture",
                 fmt::format("is '{}', but the model is of type {}. Serve the adapter on the model "
                             "that it was trained on.",
                             architecture.name, printable(model_type)),
                 Fault::kConfigMismatch);
  }
  // A config may leave the number of KV heads to its family's default, which no layout knows.
  Json decoder = nested.json();
  const Module* q = model.find("layers.0.self_attn.q_proj");
  const Module* k = model.find("layers.0.self_attn.k_proj");
  if (const auto num_heads = nested.find<int>("num_attention_heads");
      num_heads && q != nullptr && k != nullptr && !nested.has("num_key_value_heads")) {
    decoder["num_key_value_heads"] = std::int64_t{*num_heads} * k->rows / q->rows;
  }
  return architecture.layout(Config::parse(decoder.dump(), whole.file_name()));
}

// In memory, and not in blocks.
StoredTensor in_floats(const StoredTensor& tensor) {
  return restored(tensor.blocks != nullptr ? map_values(tensor) : tensor);
}

class Unconverter {
 public:
  Unconverter(gguf::Layout layout, const ModuleTable& model)
      : layout_(std::move(layout)), model_(model) {}

  std::vector<StoredTensor> run(const std::vector<StoredTensor>& stored) {
    std::vector<StoredTensor> norms;
    for (const StoredTensor& tensor : stored) {
      const std::string_view leaf = leaf_of(tensor.name);
      if (leaf != "lora_a" && leaf != "lora_b") {
        norms.push_back(tensor);
        continue;
      }
      Pair& pair = pairs_[std::string(parent_of(tensor.name))];
      ModuleChange::Slot& slot = leaf == "lora_a" ? pair.a : pair.b;
      if (slot) refuse_conflict(tensor, *slot);
      slot = in_floats(tensor);
    }
    for (const auto& [name, pair] : pairs_) require_both_halves(pair.a, pair.b);
    join_split();
    for (const auto& [name, pair] : pairs_) add_stack(name, pair.a.value(), pair.b.value());
    for (const StoredTensor& norm : gguf::restore_tensors(layout_, std::move(norms)).tensors) {
      tensors_.push_back(in_floats(norm));
    }
    return std::move(tensors_);
  }

  // By module name, once run() has returned.
  [[nodiscard]] const std::map<std::string, int>& ranks() const { return ranks_; }

 private:
  using Change = gguf::Rule::Change;

  struct Pair {
    ModuleChange::Slot a;
    ModuleChange::Slot b;
  };

  [[nodiscard]] const gguf::Rule* rule_of(const gguf::StoredName& name) const {
    return name.suffix == ".weight" ? layout_.find(name.stem, name.layer.has_value()) : nullptr;
  }

  // The converter splits some modules in two by their outputs. Both parts have the module's A.
  void join_split() {
    for (auto& [name, pair] : pairs_) {
      const gguf::StoredName parsed(name);
      const gguf::Rule* rule = rule_of(parsed);
      if (rule == nullptr || rule->joined.empty()) continue;
      const std::string other =
          fmt::format("blk.{}.{}.weight", parsed.layer.value_or(0), rule->joined);
      const auto second = pairs_.extract(other);
      if (second.empty() || second.mapped().a.value().to_floats() != pair.a.value().to_floats()) {
        pair.a.value().fail(
            fmt::format("is for half of a module, and needs an equal '{}.lora_a' "
                        "for the other half. {}",
                        other, kConvertAgain));
      }
      pair.b = restored(join_rows(pair.b.value(), second.mapped().b.value()));
    }
  }

  // The LoRAs of a layer's experts are stacked, perhaps with one A for all.
  void add_stack(const std::string& name, const StoredTensor& a, const StoredTensor& b) {
    const gguf::StoredName parsed(name);
    if (!parsed.stem.ends_with("_exps") || parsed.expert) {
      return add(parsed, parsed.expert.value_or(0), a, b);
    }
    if (a.shape.size() != 3 || b.shape.size() != 3 ||
        (a.shape[0] != 1 && a.shape[0] != b.shape[0])) {
      refuse_shapes(a, b);
    }
    for (int expert = 0; expert < b.shape[0]; ++expert) {
      add(parsed, expert, slice(a, expert % a.shape[0]), slice(b, expert));
    }
    // A stack that is too short would leave the model's last experts unadapted.
    if (find_module(parsed, static_cast<int>(b.shape[0])) != nullptr) refuse_shapes(a, b);
  }

  [[nodiscard]] const Module* find_module(const gguf::StoredName& name, int expert) const {
    const gguf::Rule* rule = rule_of(name);
    if (rule == nullptr) return nullptr;
    const std::string layer = name.layer ? fmt::format("{}.{}.", layout_.layers, *name.layer) : "";
    return model_.find(layer + fmt::format(fmt::runtime(rule->name), expert));
  }

  void add(const gguf::StoredName& name, int expert, StoredTensor a, StoredTensor b) {
    const Module* module = find_module(name, expert);
    if (module == nullptr) {
      a.fail(
          "matches no module of the model, and ignoring it could change the answers. Check that "
          "the adapter was trained on this model.",
          Fault::kExtraTensor);
    }
    if (a.shape.size() != 2 || b.shape.size() != 2) refuse_shapes(a, b);
    const gguf::Rule& rule = *rule_of(name);
    if (name.stem.ends_with("token_embd")) a = transposed(a);
    // The converter transposes a Conv1D's update, although PEFT's is already [outputs, inputs].
    if (rule.change == Change::kConv1d) b = transposed(std::exchange(a, transposed(b)));
    if (a.shape[0] != b.shape[1] || a.shape[0] > kMaxWidth) refuse_shapes(a, b);
    if (rule.rows) b = restored(reorder_rows(b, rule.rows(b.shape[0])));
    if (rule.columns) a = restored(reorder_columns(a, rule.columns(a.shape[1])));
    ranks_[module->name] = static_cast<int>(a.shape[0]);
    const bool is_embedding = module->kind == Module::Kind::kEmbedding;
    add_as(std::move(a), module->name + (is_embedding ? ".lora_embedding_A" : ".lora_A.weight"));
    add_as(std::move(b), module->name + (is_embedding ? ".lora_embedding_B" : ".lora_B.weight"));
  }

  void add_as(StoredTensor tensor, std::string name) {
    tensor.former_name = std::exchange(tensor.name, std::move(name));
    tensors_.push_back(std::move(tensor));
  }

  [[noreturn]] static void refuse_shapes(const StoredTensor& a, const StoredTensor& b) {
    a.fail(fmt::format("has shape {} and its other factor {}, which make no LoRA for this model. "
                       "Check that the adapter was trained on it.",
                       format_shape(a.shape), format_shape(b.shape)),
           Fault::kConfigMismatch);
  }

  gguf::Layout layout_;
  const ModuleTable& model_;
  std::map<std::string, Pair> pairs_;  // by the name of the base's tensor
  std::vector<StoredTensor> tensors_;
  std::map<std::string, int> ranks_;
};

Config make_peft_config(const GgufFile& file, const std::map<std::string, int>& ranks) {
  std::map<int, int> counts;
  for (const auto& [module, rank] : ranks) ++counts[rank];
  const auto usual = std::ranges::max_element(counts, {}, [](const auto& n) { return n.second; });
  const int usual_rank = usual == counts.end() ? 1 : usual->first;
  Json config = {{"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"r", usual_rank}};
  Json other_ranks = Json::object();
  for (const auto& [module, rank] : ranks) {
    config["target_modules"].push_back(module);
    if (rank != usual_rank) other_ranks[module] = rank;
  }
  config["rank_pattern"] = other_ranks;
  // In llama.cpp, an alpha of 0 or none means a scale of 1.
  const Config adapter = file.settings("adapter");
  const double alpha = adapter.find<double>("lora.alpha").value_or(0);
  config["lora_alpha"] = alpha != 0 ? alpha : usual_rank;
  if (alpha == 0) config["alpha_pattern"] = other_ranks;
  if (const auto tokens = adapter.find<std::vector<int>>("alora.invocation_tokens")) {
    config["alora_invocation_tokens"] = *tokens;
  }
  return Config::parse(config.dump(), file.name());
}

}  // namespace

std::optional<std::filesystem::path> find_gguf_adapter(const std::filesystem::path& path) {
  if (std::error_code error; !std::filesystem::is_directory(path, error)) {
    const bool is_file = path.extension() == ".gguf" || std::filesystem::exists(path, error);
    return is_file ? std::optional(path) : std::nullopt;
  }
  std::vector<std::string> names;
  for (const std::string& name : list_weight_files(path)) {
    if (name.ends_with(".gguf")) {
      names.push_back(name);
    } else if (name.starts_with("adapter_model.")) {
      return std::nullopt;
    }
  }
  if (names.size() <= 1) return names.empty() ? std::nullopt : std::optional(path / names.front());
  throw CheckpointError(
      fmt::format("{}: it holds {} GGUF files ({}). Give the path of the adapter's.", path.string(),
                  names.size(), printable(fmt::format("{}", fmt::join(names, ", ")))));
}

UnconvertedAdapter read_gguf_adapter(const std::filesystem::path& path, const ModuleTable& model) {
  // A model that is given by mistake is refused before it is copied into memory.
  require_lora_file(GgufFile(FileBytes::map(path)));
  const std::shared_ptr<const FileBytes> bytes = FileBytes::read(path);
  const GgufFile file(bytes);
  Unconverter unconverter(layout_for(file, model), model);
  std::vector<StoredTensor> tensors = unconverter.run(file.tensors());
  return {make_peft_config(file, unconverter.ranks()), bytes, std::move(tensors)};
}

}  // namespace graft
