#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/mistral_params.h"
#include "graft/errors.h"
#include "quant/format.h"

namespace graft {
namespace {

template <class Action>
void attempt(const Action& action) {
  try {
    (void)action();
  } catch (const CheckpointError&) {
  }
}

// Asks for one key as every type. Errors are slow, so `choice` picks the key.
void visit(const Config& config, std::size_t choice) {
  const std::vector<std::string> keys = config.keys();
  if (keys.empty()) return;
  const std::string& key = keys[choice % keys.size()];
  (void)config.is_blank(key);
  attempt([&] { return config.get<bool>(key, false); });
  attempt([&] { return config.require<std::vector<int>>(key); });
  attempt([&] { return config.find<std::vector<double>>(key); });
  attempt([&] { return config.find<std::vector<std::string>>(key); });
  for (const std::string& each : keys) {
    if (config.is_object(each)) visit(*config.child(each), choice);
  }
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  attempt([&] {
    const Config config = Config::parse({reinterpret_cast<const char*>(data), size}, "config.json");
    visit(config, size);
    (void)config.assumed_values();
    SideConfigs made;
    attempt([&] { return config_of_mistral_params(config, made); });
    const std::optional<Format> format = detect_format({}, config);
    if (!format) return;
    // Matches the config's patterns against a name before it misses the first tensor.
    Ledger ledger("fuzz", {});
    const ModuleSpec spec{"model.layers.0.self_attn.k_proj", ModuleSpec::Role::kLinear, 64, 192};
    ModuleTensors module(spec, ledger);
    format->read(module);
  });
  return 0;
}
