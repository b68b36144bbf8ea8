#include "models/config_overrides.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace graft {
namespace {

constexpr const char* kOverridesFlag = "--hf-overrides";
constexpr const char* kOlderRope = "rope_scaling";
constexpr const char* kNewerRope = "rope_parameters";
constexpr const char* kFullLayers = "full_attention";
// These keys may appear inside the RoPE object or next to it in the config.
constexpr std::array kLooseRopeKeys = {"rope_theta", "partial_rotary_factor"};
constexpr std::array kKeptRopeKeys = {"rope_theta", "partial_rotary_factor", "mrope_section",
                                      "mrope_interleaved"};

// Empty unless there is an object by that key.
Json object_at(const Json& holder, const std::string& key) {
  return holder.contains(key) && holder[key].is_object() ? holder[key] : Json::object();
}

Json with_scaling(const Json& stored, Json scaling) {
  for (const char* key : kKeptRopeKeys) {
    if (stored.contains(key) && !scaling.contains(key)) scaling[key] = stored[key];
  }
  return scaling;
}

// `stored` is one object of RoPE's settings. A scaling of null removes the stored one.
Json changed_rope(Json stored, const Json& patch) {
  for (const char* key : kLooseRopeKeys) {
    if (patch.contains(key)) stored[key] = patch[key];
  }
  if (!patch.contains(kOlderRope) && !patch.contains(kNewerRope)) return stored;
  Json scaling = object_at(patch, kNewerRope);
  scaling.update(object_at(patch, kOlderRope));
  return with_scaling(stored, scaling);
}

// Gemma has a RoPE object for each layer type. Overrides that name no type apply to full_attention.
void patch_rope_by_layer(const Json& stored, Json& patch) {
  Json by_type = stored[kNewerRope];
  const Json given = object_at(patch, kNewerRope);
  for (const auto& item : given.items()) {
    by_type[item.key()] = item.value().is_object()
                              ? with_scaling(object_at(by_type, item.key()), item.value())
                              : item.value();
  }
  patch.erase(kNewerRope);
  by_type[kFullLayers] = changed_rope(object_at(by_type, kFullLayers), patch);
  patch[kNewerRope] = by_type;
  if (patch.contains(kOlderRope)) patch[kOlderRope] = nullptr;
}

void patch_rope(const Json& stored, Json& patch) {
  const auto is_given = [&](const char* key) { return patch.contains(key); };
  if (!is_given(kOlderRope) && !is_given(kNewerRope) &&
      std::ranges::none_of(kLooseRopeKeys, is_given)) {
    return;
  }
  for (const char* key : {kOlderRope, kNewerRope}) {
    // Leave a value of the wrong type for the config's reader to report.
    if (is_given(key) && !patch[key].is_object() && !patch[key].is_null()) return;
  }
  if (object_at(stored, kNewerRope).contains(kFullLayers))
    return patch_rope_by_layer(stored, patch);
  if (object_at(patch, kNewerRope).contains(kFullLayers)) return;
  const Json older = object_at(stored, kOlderRope);
  const Json object = changed_rope(older.empty() ? object_at(stored, kNewerRope) : older, patch);
  // rope_scaling takes precedence over rope_parameters when read, so set one and null the other.
  const bool uses_newer = is_given(kNewerRope) && !is_given(kOlderRope);
  patch[kOlderRope] = uses_newer ? Json() : object;
  patch[kNewerRope] = uses_newer ? object : Json();
}

}  // namespace

Config with_overrides(const Config& config, std::string_view overrides) {
  Json patch = Json::parse(overrides, nullptr, false);
  if (!patch.is_object() || patch.empty()) return config.patched(overrides, kOverridesFlag);
  const char* decoder = config.is_object("text_config") ? "text_config" : "llm_config";
  if (!config.is_object(decoder)) {
    patch_rope(config.json(), patch);
  } else if (!patch.contains(decoder) || patch[decoder].is_object()) {
    Json nested = object_at(patch, decoder);
    for (const auto& item : patch.items()) {
      const std::string& key = item.key();
      const bool is_outer = key.ends_with("_config") || key == "model_type";
      if (!is_outer && !nested.contains(key)) nested[key] = item.value();
    }
    patch_rope(config.json()[decoder], nested);
    patch[decoder] = nested;
  }
  return config.patched(patch.dump(), kOverridesFlag);
}

}  // namespace graft
