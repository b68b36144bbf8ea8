#include "layers/rope_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <numbers>
#include <utility>

#include "base/repeatable_math.h"
#include "base/text.h"

namespace graft {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Reads RoPE settings from the RoPE object (rope_scaling or rope_parameters) or from the config
// that contains it. A value in the RoPE object takes precedence.
class RopeSettings {
 public:
  RopeSettings(Config config, Config object, int max_position_embeddings)
      : outer_(std::move(config)),
        inner_(std::move(object)),
        max_positions_(max_position_embeddings) {}

  [[nodiscard]] std::string kind() const {
    auto name = inner_.find<std::string>("rope_type")
                    .value_or(inner_.find<std::string>("type").value_or("default"));
    // Early Phi-3 configs call LongRoPE "su" or "yarn".
    if (name == "su" || (name == "yarn" && inner_.has("long_factor"))) name = "longrope";
    return name;
  }

  [[nodiscard]] double theta(const RopeDefaults& defaults) const {
    if (inner_.has("rope_theta")) return required("rope_theta");
    return checked(outer_, defaults.theta_key, outer_.get(defaults.theta_key, defaults.theta));
  }
  [[nodiscard]] double share(double fallback) const {
    const char* key = "partial_rotary_factor";
    const Config& holder = inner_.has(key) ? inner_ : outer_;
    if (!holder.has(key)) return fallback;
    if (positive(holder, key) > 1) holder.fail(key, "is above 1. Correct it.");
    return positive(holder, key);
  }
  [[nodiscard]] double required(const char* key) const { return positive(inner_, key); }
  // transformers takes a zero here to mean "unset".
  [[nodiscard]] double optional(const char* key, double fallback) const {
    return inner_.find<double>(key).value_or(0) != 0 ? required(key) : fallback;
  }

  // For this key alone, the outer config takes precedence.
  [[nodiscard]] double original_length() const {
    const char* key = "original_max_position_embeddings";
    return outer_.has(key) ? positive(outer_, key) : optional(key, max_positions_);
  }

  [[nodiscard]] double max_positions() const { return max_positions_; }
  [[nodiscard]] const Config& object() const { return inner_; }

 private:
  static double checked(const Config& config, const char* key, double value) {
    if (value > 0) return value;
    config.fail(key, fmt::format("is {}, but must be above 0. Correct it.", value));
  }
  static double positive(const Config& config, const char* key) {
    return checked(config, key, config.require<double>(key));
  }

  Config outer_;
  Config inner_;
  int max_positions_;
};

// Computed in float32, as in transformers: at large positions, even the last bit of a frequency
// changes the angle noticeably.
std::vector<float> base_frequencies(double theta, int width) {
  std::vector<float> frequencies;
  for (int i = 0; i < width; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(width);
    frequencies.push_back(1.0F / repeatable::pow(static_cast<float>(theta), exponent));
  }
  return frequencies;
}

// Interpolates between frequency (kept = 1) and frequency / factor (kept = 0).
float blend(float frequency, double factor, double kept) {
  return static_cast<float>(frequency * kept + frequency / factor * (1 - kept));
}

void scale_llama3(const RopeSettings& settings, RopeConfig& rope) {
  const double low = settings.required("low_freq_factor");
  const double high = settings.required("high_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = settings.original_length() * frequency / kTurn;
    double kept = turns < low ? 0 : 1;
    if (turns >= low && turns < high) kept = (turns - low) / (high - low);
    frequency = blend(frequency, settings.required("factor"), kept);
  }
}

double yarn_attention_factor(const RopeSettings& settings, double factor) {
  if (settings.object().has("attention_factor")) return settings.required("attention_factor");
  const auto grown = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * repeatable::log(factor) + 1;
  };
  const double mscale = settings.optional("mscale", 0);
  const double mscale_all_dim = settings.optional("mscale_all_dim", 0);
  return mscale > 0 && mscale_all_dim > 0 ? grown(mscale) / grown(mscale_all_dim) : grown(1);
}

// Returns the context length after scaling.
double scale_yarn(const RopeSettings& settings, double theta, RopeConfig& rope) {
  const double length = settings.original_length();
  const double factor = settings.optional("factor", settings.max_positions() / length);
  const auto width = static_cast<double>(2 * rope.frequencies.size());
  const auto index_making = [&](double turns) {
    return width * repeatable::log(length / (turns * kTurn)) / (2 * repeatable::log(theta));
  };
  double low = index_making(settings.optional("beta_fast", 32));
  double high = index_making(settings.optional("beta_slow", 1));
  if (settings.object().find<bool>("truncate").value_or(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1);
  if (low == high) high += 0.001;
  for (std::size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double ramp = std::clamp((static_cast<double>(i) - low) / (high - low), 0.0, 1.0);
    rope.frequencies[i] = blend(rope.frequencies[i], factor, 1 - ramp);
  }
  rope.attention_factor = static_cast<float>(yarn_attention_factor(settings, factor));
  return length * factor;
}

// transformers switches from the short factors to the long ones when a sequence outgrows the
// original context, which would change keys that are already cached. So, as in vLLM, the longest
// sequence that the engine accepts chooses one list for every token.
void scale_longrope(const RopeSettings& settings, double max_model_len, RopeConfig& rope) {
  const double length = settings.original_length();
  const bool is_long = max_model_len > length;
  const char* key = is_long ? "long_factor" : "short_factor";
  const auto factors = settings.object().require<std::vector<double>>(key);
  if (factors.size() != rope.frequencies.size() || std::ranges::min(factors) <= 0) {
    settings.object().fail(
        key, fmt::format("must list {} numbers above 0. Correct it.", rope.frequencies.size()));
  }
  for (std::size_t i = 0; i < factors.size(); ++i) {
    rope.frequencies[i] = blend(rope.frequencies[i], factors[i], 0);
  }
  const double factor = settings.optional("factor", settings.max_positions() / length);
  const double grown =
      factor <= 1 ? 1 : std::sqrt(1 + repeatable::log(factor) / repeatable::log(length));
  rope.attention_factor = static_cast<float>(settings.optional("attention_factor", grown));
  if (!is_long) return;
  rope.warning = fmt::format(
      "LongRoPE's long factors apply to every request, as in vLLM, but transformers uses the short "
      "ones up to {0} tokens. To match it there, and adapters trained there, set --max-model-len "
      "{0}.",
      length);
}

}  // namespace

Config find_rope_object(const Config& config, const char* fallback) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (config.is_blank(key)) continue;
    Config object = config.child(key).value();
    for (const char* layer_type : {"full_attention", "sliding_attention"}) {
      if (!object.contains(layer_type)) continue;
      object.fail(layer_type,
                  "sets RoPE for one layer type, which this family does not allow. "
                  "Check that model_type is right.");
    }
    return object;
  }
  return Config::parse(fallback, config.file_name());
}

Config rope_object_for(const Config& config, const char* layer_type, const char* fallback) {
  if (const auto all = config.child("rope_parameters")) {
    if (const auto object = all->child(layer_type)) return *object;
    if (all->contains("rope_type") || all->contains("rope_theta")) {
      config.fail("rope_parameters",
                  "is not keyed by layer type, so it is unclear which layers it is for. Put its "
                  "values under full_attention and sliding_attention.");
    }
  }
  return Config::parse(fallback, config.file_name());
}

Config full_rope_object(const Config& config) {
  Config object = rope_object_for(config, "full_attention");
  if (config.is_blank("rope_scaling")) return object;
  const Config scaling = find_rope_object(config);
  return object.keys().empty() ? scaling : object.patched(scaling.json().dump(), "rope_scaling");
}

RopeConfig read_rope_config(const Config& config, const Config& object, int head_dim,
                            int max_position_embeddings, const RopeDefaults& defaults,
                            std::optional<int> max_model_len) {
  const RopeSettings settings(config, object, max_position_embeddings);
  const std::string kind = settings.kind();
  const double theta = settings.theta(defaults);
  const double share = settings.share(defaults.share.value_or(1));
  const int width = kind == "proportional" ? head_dim : static_cast<int>(head_dim * share);
  if (width != head_dim && !defaults.share) {
    config.fail("partial_rotary_factor",
                "rotates only part of each head, which this family does not do. Check that "
                "model_type is right, or remove the key.");
  }
  if (width == 0) config.fail("partial_rotary_factor", "leaves no channel to rotate. Raise it.");

  RopeConfig rope{base_frequencies(theta, width)};
  double max_positions = max_position_embeddings;
  if (kind == "linear") {
    for (float& frequency : rope.frequencies)
      frequency = blend(frequency, settings.required("factor"), 0);
    max_positions *= settings.required("factor");
  } else if (kind == "proportional") {
    const double num_rotated = std::floor(share * head_dim / 2);
    for (int i = 0; i < head_dim / 2; ++i) {
      float& frequency = rope.frequencies[i];
      frequency = i < num_rotated ? blend(frequency, settings.optional("factor", 1), 0) : 0.0F;
    }
  } else if (kind == "llama3") {
    scale_llama3(settings, rope);
  } else if (kind == "yarn") {
    max_positions = scale_yarn(settings, theta, rope);
  } else if (kind == "longrope") {
    scale_longrope(settings, max_model_len.value_or(max_position_embeddings), rope);
  } else if (kind != "default" && kind != "dynamic") {
    // Dynamic scaling is plain RoPE up to max_position_embeddings. Past it, a token's angles depend
    // on how the sequence was cut into steps, so max_positions is not extended.
    settings.object().fail(
        settings.object().has("rope_type") ? "rope_type" : "type",
        fmt::format("is '{}', but graft computes only default, linear, dynamic, llama3, yarn, "
                    "longrope and proportional RoPE. Use a model with one of those.",
                    printable(kind)));
  }
  rope.max_positions = static_cast<int>(
      std::clamp<double>(max_positions, max_position_embeddings, std::numeric_limits<int>::max()));
  return rope;
}

}  // namespace graft
