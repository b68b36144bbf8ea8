#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "models/encoders/families.h"
#include "models/families.h"
#include "vision/vision.h"

namespace graft {
namespace {

struct Family {
  std::string_view model_type;
  DecoderSpec (*make)(const FamilyParts& parts);
  bool is_tied_by_default = false;
};

constexpr std::array kFamilies = {
    Family{"llama", make_llama},
    Family{"mistral", make_mistral},
    Family{"qwen2", make_qwen2},
    Family{"qwen3", make_qwen3},
    Family{"qwen3_moe", make_qwen3_moe},
    Family{"qwen2_vl_text", make_qwen2_vl},
    Family{"qwen2_5_vl_text", make_qwen2_vl},
    Family{"qwen3_vl_text", make_qwen3_vl},
    Family{"qwen3_vl_moe_text", make_qwen3_vl_moe, true},
    Family{"qwen3_5_text", make_qwen3_5},
    Family{"qwen3_5_moe_text", make_qwen3_5_moe},
    Family{"llama4_text", make_llama4},
    Family{"gemma3_text", make_gemma3, true},
    Family{"gemma4_text", make_gemma4, true},
    Family{"mixtral", make_mixtral},
    Family{"ministral3", make_ministral3},
    Family{"gemma2", make_gemma2, true},
    Family{"gemma4_unified_text", make_gemma4_unified, true},
    Family{"gpt_oss", make_gpt_oss},
    Family{"gpt2", make_gpt2, true},
    Family{"phi3", make_phi3},
    Family{"glm4_moe", make_glm4_moe},
    Family{"deepseek_v3", make_deepseek_v3},
    Family{"kimi_k2", make_deepseek_v3},
    Family{"granite", make_granite},
    Family{"granitemoe", make_granite_moe},
    Family{"granitemoehybrid", make_granite_hybrid},
    Family{"nemotron_h", make_nemotron_h},
    Family{"lfm2", make_lfm2, true},
    Family{"lfm2_moe", make_lfm2_moe, true},
    Family{"qwen3_next", make_qwen3_next},
    Family{"olmo3", make_olmo3},
    Family{"smollm3", make_smollm3, true},
    Family{"muse_glimmer_text", make_muse_glimmer},
};

struct EncoderFamily {
  std::string_view model_type;
  EncoderSpec (*make)(const ModelParts& parts);
};

constexpr std::array kEncoderFamilies = {
    EncoderFamily{"bert", make_bert},
    EncoderFamily{"distilbert", make_distilbert},
    EncoderFamily{"roberta", make_roberta},
    EncoderFamily{"xlm-roberta", make_roberta},
    EncoderFamily{"camembert", make_roberta},
    EncoderFamily{"mpnet", make_mpnet},
    EncoderFamily{"modernbert", make_modernbert},
};

// A multimodal model: a decoder of one of the families above, and a vision tower.
struct Wrapper {
  std::string_view model_type;
  // The first is the default. If there are more, the nested config's model_type chooses.
  std::vector<std::string_view> decoders;
  // Null if graft runs only the model's text.
  std::unique_ptr<Vision> (*make_vision)(const VisionParts& parts);
  std::vector<std::string> vision_trees;
  bool is_tied_by_default = false;
  std::vector<std::string> audio_trees;
};

const std::vector<Wrapper>& wrappers() {
  const std::vector<std::string_view> internvl = {"qwen2", "qwen3", "qwen3_moe", "llama",
                                                  "mistral"};
  static const std::vector<Wrapper> kWrappers = {
      {"qwen2_vl", {"qwen2_vl_text"}, make_qwen2_vl_vision, {"visual"}},
      {"qwen2_5_vl", {"qwen2_5_vl_text"}, make_qwen2_5_vl_vision, {"visual"}},
      {"qwen3_vl", {"qwen3_vl_text"}, make_qwen3_vl_vision, {"visual"}},
      {"qwen3_vl_moe", {"qwen3_vl_moe_text"}, make_qwen3_vl_vision, {"visual"}},
      {"qwen3_5", {"qwen3_5_text"}, make_qwen3_5_vision, {"visual"}},
      {"qwen3_5_moe", {"qwen3_5_moe_text"}, make_qwen3_5_vision, {"visual"}},
      {"llama4", {"llama4_text"}, make_llama4_vision, {"vision_model", "multi_modal_projector"}},
      {"internvl_chat", internvl, make_internvl_chat_vision, {"vision_model", "mlp1"}},
      {"internvl", internvl, make_internvl_vision, {"vision_tower", "multi_modal_projector"}, true},
      {"gemma3",
       {"gemma3_text"},
       make_gemma3_vision,
       {"vision_tower", "multi_modal_projector"},
       true},
      {"gemma4",
       {"gemma4_text"},
       make_gemma4_vision,
       {"vision_tower", "embed_vision"},
       true,
       {"audio_tower", "embed_audio"}},
      {"gemma4_unified",
       {"gemma4_unified_text"},
       make_gemma4_unified_vision,
       {"vision_embedder", "embed_vision"},
       true,
       {"embed_audio"}},
      {"mistral3",
       {"mistral", "ministral3"},
       make_mistral3_vision,
       {"vision_tower", "multi_modal_projector"},
       true},
      {"muse_glimmer",
       {"muse_glimmer_text"},
       nullptr,
       {"vision_tower", "vision_adapter", "vision_projection"}},
  };
  return kWrappers;
}

[[noreturn]] void refuse_type(const Config& config, const std::vector<std::string_view>& known) {
  config.fail(
      "model_type",
      fmt::format("is '{}', which graft does not run. Use a model of type {}.",
                  printable(config.require<std::string>("model_type")), fmt::join(known, ", ")));
}

const Family& family_named(std::string_view model_type, const Config& config) {
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return family;
    known.push_back(family.model_type);
  }
  for (const Wrapper& wrapper : wrappers()) known.push_back(wrapper.model_type);
  for (const EncoderFamily& encoder : kEncoderFamilies) known.push_back(encoder.model_type);
  refuse_type(config, known);
}

const Family& decoder_of(const Wrapper& wrapper, const Config& nested) {
  const auto named = nested.find<std::string>("model_type");
  if (!named || wrapper.decoders.size() == 1) return family_named(wrapper.decoders.front(), nested);
  if (std::ranges::count(wrapper.decoders, *named) == 0) refuse_type(nested, wrapper.decoders);
  return family_named(*named, nested);
}

// The decoder's name prefix depends on the transformers class that saved it, not on the family.
WeightScope find_decoder(ModuleTable& modules) {
  for (const char* name : {"model.language_model", "language_model.model", "language_model",
                           "backbone", "transformer", ""}) {
    WeightScope scope{&modules, name};
    for (const char* child : {"embed_tokens", "layers", "h"}) {
      if (modules.ledger().has_module((scope / child).name)) return scope;
    }
  }
  return {&modules, "model"};
}

// Null if there is no tower to run.
std::unique_ptr<Vision> build_vision(const Wrapper& wrapper, const ModelParts& parts,
                                     const DecoderSpec& spec) {
  ModuleTable& modules = parts.modules;
  for (const std::string& tree : wrapper.audio_trees)
    modules.skip_tree(tree, "graft takes no audio");
  // Fine-tunes for text are often saved without their tower.
  const bool has_tower = std::ranges::any_of(wrapper.vision_trees, [&](const std::string& tree) {
    return modules.ledger().has_module(tree) || modules.ledger().has_module("model." + tree);
  });
  if (has_tower && !parts.language_model_only) {
    if (wrapper.make_vision == nullptr) {
      parts.config.fail("vision_config",
                        "describes a vision tower that graft does not run. Serve the text alone "
                        "with --language-model-only.",
                        Fault::kUnsupported);
    }
    return wrapper.make_vision({parts.config, modules, parts.side_configs,
                                parts.mm_processor_kwargs, spec.hidden_size, spec.norm.eps});
  }
  for (const std::string& tree : wrapper.vision_trees) {
    modules.skip_tree(tree, "only the language model is served");
  }
  return nullptr;
}

std::unique_ptr<Model> build(const Family& family, const Wrapper* wrapper,
                             const ModelParts& parts) {
  const Config config = wrapper != nullptr ? decoder_config_of(parts.config) : parts.config;
  const WeightScope scope = find_decoder(parts.modules);
  DecoderSpec spec = family.make({config, scope, &parts.cache_plan, parts.max_model_len});
  spec.has_head = parts.needs_logits && !spec.is_bidirectional;
  // Layers that cannot look ahead keep their cache.
  const CacheCosts cache = parts.cache_plan.costs(parts.modules.backend());
  if (spec.is_bidirectional && (!cache.groups.empty() || cache.slot_bytes > 0)) {
    config.fail("is_causal",
                "is false, but graft runs some of this family's layers only causally. Run this "
                "model with transformers.",
                Fault::kUnsupported);
  }
  // A stored head is always used, so tying matters only without one. Either config level may tie.
  const char* tie = "tie_word_embeddings";
  const bool is_tied = config.find<bool>(tie).value_or(false) ||
                       parts.config.get(tie, wrapper != nullptr ? wrapper->is_tied_by_default
                                                                : family.is_tied_by_default);
  auto vision = wrapper != nullptr ? build_vision(*wrapper, parts, spec) : nullptr;
  const bool may_tie = spec.is_tied.value_or(is_tied);
  return make_decoder(std::move(spec), scope, may_tie, std::move(vision));
}

}  // namespace

Config decoder_config_of(const Config& config) {
  for (const char* key : {"text_config", "llm_config"}) {
    if (config.is_object(key)) return config.child(key).value();
  }
  return config;
}

ModelFactory find_family(const Config& config) {
  const auto model_type = config.require<std::string>("model_type");
  for (const EncoderFamily& encoder : kEncoderFamilies) {
    if (encoder.model_type != model_type) continue;
    return [make = encoder.make](const ModelParts& parts) {
      return make_encoder(make(parts), parts.modules);
    };
  }
  const auto found = std::ranges::find(wrappers(), model_type, &Wrapper::model_type);
  const Wrapper* wrapper = found == wrappers().end() ? nullptr : &*found;
  const Family* family = wrapper != nullptr ? &decoder_of(*wrapper, decoder_config_of(config))
                                            : &family_named(model_type, config);
  return [=](const ModelParts& parts) { return build(*family, wrapper, parts); };
}

}  // namespace graft
