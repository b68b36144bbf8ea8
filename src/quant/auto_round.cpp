// Intel's auto-round, whose integer formats are GPTQ's and AWQ's tensors under its own config.

#include <unordered_map>

#include "checkpoint/module_names.h"
#include "quant/int_scheme.h"

namespace graft {
namespace {

enum class Packing { kGptq1, kGptq2, kAwq };

Packing packing_of(const Config& config) {
  if (!config.has("packing_format")) {
    // Older configs have no packing_format, and the kernel named in `backend` implies the layout.
    const std::string backend = lower_case_value(config, "backend");
    if (backend.find("awq") != std::string::npos) return Packing::kAwq;
    const bool is_own = backend.starts_with("auto_round") && backend.find("gptq") == backend.npos;
    return is_own ? Packing::kGptq2 : Packing::kGptq1;
  }
  const std::string name = lower_case_value(config, "packing_format");
  if (name == "auto_round:auto_gptq" || name == "auto_round:gptq" || name == "auto")
    return Packing::kGptq1;
  if (name == "auto_round" || name == "auto_round:gptqmodel") return Packing::kGptq2;
  if (name == "auto_round:auto_awq" || name == "auto_round:awq") return Packing::kAwq;
  refuse(config, "packing_format", "is not one of auto-round's GPTQ and AWQ layouts");
}

void require_integers(const Config& config) {
  const std::string type = lower_case_value(config, "data_type", "int");
  if (type != "int" && type != "int_sym" && type != "int_asym") {
    refuse(config, "data_type", "is not a type that graft reads from auto-round (int)");
  }
}

// The keys of extra_config are whole module names, parts of names, or regular expressions.
class ExtraSchemes {
 public:
  explicit ExtraSchemes(const Config& config) : default_(IntScheme{}.updated(config)) {
    const auto extra = config.child("extra_config");
    if (!extra) return;
    for (const auto& [key, changes] : extra->children()) {
      // A module with 16 bits or more is unquantized, which is detected from its tensors.
      if (changes.find<int>("bits").value_or(0) >= 16) continue;
      require_integers(changes);
      const IntScheme scheme = default_.updated(changes);
      by_name_.emplace(common_name(key), scheme);
      if (key.find_first_of(R"(*+?^$()[]{}|\)") != std::string::npos) {
        partial_.push_back({key, Pattern(key, extra->where(key)), scheme});
      } else if (!names_one_expert(key)) {
        partial_.push_back({key, std::nullopt, scheme});
      }
    }
  }

  [[nodiscard]] const IntScheme& of(std::string_view module) const {
    if (const auto named = by_name_.find(common_name(module)); named != by_name_.end()) {
      return named->second;
    }
    for (const std::string& name : spellings_of(module)) {
      for (const Override& each : partial_) {
        const bool occurs =
            each.pattern ? each.pattern->occurs_in(name) : name.find(each.key) != std::string::npos;
        if (occurs) return each.scheme;
      }
    }
    return default_;
  }

 private:
  struct Override {
    std::string key;
    std::optional<Pattern> pattern;
    IntScheme scheme;
  };

  // Keys for single experts need no substring matching: there can be tens of thousands of them, and
  // none is part of another module's name.
  static bool names_one_expert(std::string_view key) {
    return common_name(key).starts_with("layers.") && key.ends_with("_proj") &&
           leaf_of(parent_of(parent_of(key))) == "experts";
  }

  IntScheme default_;
  std::unordered_map<std::string, IntScheme> by_name_;  // by common name
  std::vector<Override> partial_;
};

}  // namespace

Format auto_round_format(const FormatConfig& config) {
  require_integers(config.main);
  for (const std::string_view key : {"rotation_config", "hadamard_config"}) {
    refuse_if_set(config.main, key, "means a rotation that graft does not apply");
  }
  const Packing packing = packing_of(config.main);
  const auto read = [schemes = ExtraSchemes(config.main), packing](ModuleTensors& module) {
    const IntScheme& scheme = schemes.of(module.spec().name);
    module.expect_format(scheme.describe("auto-round"));
    if (packing == Packing::kAwq) return read_awq_gemm(module, scheme);
    return read_gptq(module, scheme,
                     packing == Packing::kGptq1 ? GptqVersion::k1 : GptqVersion::k2);
  };
  return {{"auto-round", packing == Packing::kAwq ? "awq" : "gptq"},
          {"qweight", "qzeros", "scales", "g_idx"},
          read};
}

}  // namespace graft
