#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "graft/channel_scales.h"
#include "graft/pooling.h"

namespace graft {

struct AdapterInfo {
  int rank = 0;  // the largest of any module
  int num_modules = 0;
  std::size_t size_bytes = 0;
  std::vector<std::string> warnings;
  // 32 hex digits. Within one engine, equal for adapters that have the same effect.
  std::string digest;
  std::string base_model_name;  // the base model that its config names, or empty
  // The vocabulary size for requests that use this adapter. It can differ from the model's if the
  // adapter saves its own embeddings.
  int vocab_size = 0;
  int num_labels = 0;  // of its own classification head; 0 if it has none
  // Whether rebasing changed any of the adapter's tensors, and a sentence that says so or why not.
  // The sentence is empty if the adapter was loaded without channel scales.
  bool is_moved = false;
  std::string rebase_note;
  // 32 hex digits that depend on its weight file and scaling, not on its path, on rebasing or on
  // the process. Those of a mix depend on its members' versions and weights.
  std::string version;
  // These replace EngineInfo's for requests that use this adapter.
  std::vector<Task> tasks;
  PoolingInfo pooling;
};

// One of the adapters that Engine::load_mix adds up.
struct MixMember {
  std::filesystem::path folder;
  float weight = 1.0F;
  std::optional<ChannelScales> scales;  // as for Engine::load_adapter
  std::string version;                  // unless empty, files of another version are refused
};

// A loaded PEFT adapter, made by Engine::load_adapter and valid for that engine alone. It is
// immutable, no longer needs its files, and is freed with its last handle.
class Adapter {
 public:
  Adapter() = default;
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  [[nodiscard]] virtual const AdapterInfo& info() const = 0;
};

}  // namespace graft
