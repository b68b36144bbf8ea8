#include "checkpoint/gguf/projector/tower_builder.h"

#include <fmt/format.h>

namespace graft::gguf {

std::string in_tower_layer(int layer, std::string_view name) {
  return fmt::format("v.blk.{}.{}", layer, name);
}

TowerBuilder::TowerBuilder(const GgufFile& file, const Config& model_config)
    : model(model_config), metadata_(file.settings("clip")) {
  for (StoredTensor& tensor : file.tensors()) {
    // Only a layer's matrix may stay in blocks.
    if (tensor.blocks != nullptr && tensor.shape.size() != 2) tensor = map_values(tensor);
    if (!stored_.emplace(tensor.name, tensor).second) {
      tensor.fail("is stored twice. Convert the model again.", Fault::kExtraTensor);
    }
  }
  for (const char* prefix : {"a.", "mm.a."}) skip(prefix, "graft takes no audio");
  for (const char* key : {"image_mean", "image_std"}) {
    processor[key] = metadata_.require<std::vector<double>>(fmt::format("vision.{}", key));
  }
}

int TowerBuilder::size(std::string_view key, std::optional<int> fallback, int most) const {
  return read_size(metadata_, fmt::format("vision.{}", key).c_str(), fallback, most);
}

int TowerBuilder::size_or_assume(std::string_view key, std::string_view name, int published) {
  if (!metadata_.has(fmt::format("vision.{}", key))) {
    assumed.push_back(fmt::format("{} = {}", name, published));
  }
  return size(key, published, kMaxPositions);
}

void TowerBuilder::assume(const char* setting, const Json& published) {
  processor[setting] = published;
  assumed.push_back(fmt::format("{} = {}", setting, published.dump()));
}

int TowerBuilder::num_layers() const { return size("block_count", {}, kMaxCount); }

// Converters before May 2025 called an MLP's first layer ffn_down, and its second ffn_up.
void TowerBuilder::unswap_mlps() {
  const int hidden_size = size("embedding_length");
  for (int layer = 0; layer < num_layers(); ++layer) {
    if (extent(in_tower_layer(layer, "ffn_down.weight"), 0) == hidden_size) continue;
    for (const std::string ending : {".weight", ".bias"}) {
      const std::string up = in_tower_layer(layer, "ffn_up" + ending);
      if (has(up)) std::swap(at(up), at(in_tower_layer(layer, "ffn_down" + ending)));
    }
  }
}

void TowerBuilder::read_encoder(const char* layers_key, const char* heads_key) {
  unswap_mlps();
  vision["hidden_size"] = size("embedding_length");
  // Qwen2-VL's feed_forward_length is 0, or the decoder's hidden size.
  vision["intermediate_size"] = extent(in_tower_layer(0, "ffn_up.weight"), 0);
  vision[layers_key] = num_layers();
  vision[heads_key] = size("attention.head_count", {}, kMaxCount);
  vision["patch_size"] = size("patch_size", {}, kMaxCount);
}

void TowerBuilder::read_epsilon(const char* key) {
  if (const auto epsilon = metadata_.find<double>("vision.attention.layer_norm_epsilon")) {
    vision[key] = *epsilon;
  }
}

void TowerBuilder::read_activation(const char* gelu) {
  vision["hidden_act"] = metadata_.find<bool>("use_silu").value_or(false) ? "silu" : gelu;
}

void TowerBuilder::refuse_missing(const std::string& name) const {
  throw CheckpointError(Fault::kMissingTensor, name,
                        fmt::format("{}: tensor '{}' is missing. Convert the projector again.",
                                    metadata_.file_name(), name));
}

StoredTensor& TowerBuilder::at(const std::string& name) {
  const auto found = stored_.find(name);
  if (found == stored_.end()) refuse_missing(name);
  return found->second;
}

int TowerBuilder::extent(const std::string& name, int axis) {
  const Shape shape = at(name).value_shape();
  if (axis < std::ssize(shape) && shape[axis] <= kMaxWidth) return static_cast<int>(shape[axis]);
  at(name).fail(fmt::format("has shape {}, which no tower has. The file is corrupt; download it "
                            "again.",
                            format_shape(shape)),
                Fault::kConfigMismatch);
}

StoredTensor TowerBuilder::take(const std::string& name) {
  StoredTensor tensor = std::move(at(name));
  stored_.erase(name);
  return tensor;
}

void TowerBuilder::fuse_qkv() {
  for (int layer = 0; layer < num_layers(); ++layer) {
    for (const char* ending : {"weight", "bias"}) {
      const auto name = [&](const char* part) {
        return in_tower_layer(layer, fmt::format("attn_{}.{}", part, ending));
      };
      if (has(name("qkv")) || !has(name("q"))) continue;
      StoredTensor& whole = stored_[name("qkv")] = take(name("q"));
      for (const char* part : {"k", "v"}) whole = join_rows(whole, take(name(part)));
    }
  }
}

bool TowerBuilder::rename_one(const std::string& stored, const std::string& name) {
  const std::size_t num_before = stored_.size();
  for (const char* ending : {"", ".weight", ".bias"}) {
    if (!has(stored + ending)) continue;
    StoredTensor& tensor = restored_.tensors.emplace_back(take(stored + ending));
    tensor.former_name = std::exchange(tensor.name, name + ending);
  }
  return stored_.size() < num_before;
}

void TowerBuilder::rename(std::string_view scope, Names names) {
  for (const auto& [stored, name] : names) {
    if (!rename_one(stored, fmt::format("{}.{}", scope, name))) refuse_missing(stored);
  }
}

void TowerBuilder::rename_layers(std::string_view scope, Names names) {
  for (int layer = 0; layer < num_layers(); ++layer) {
    for (const auto& [stored, name] : names) {
      rename(fmt::format("{}.{}", scope, layer), {{in_tower_layer(layer, stored), name}});
    }
  }
}

void TowerBuilder::rename_if_present(std::string_view scope, Names names) {
  for (const auto& [stored, name] : names) rename_one(stored, fmt::format("{}.{}", scope, name));
}

void TowerBuilder::skip(std::string_view prefix, const char* reason) {
  auto entry = stored_.lower_bound(prefix);
  for (; entry != stored_.end() && entry->first.starts_with(prefix); entry = stored_.erase(entry)) {
    restored_.skip_reasons[entry->first] = reason;
    restored_.tensors.push_back(std::move(entry->second));
  }
}

RestoredTensors TowerBuilder::finish() {
  if (stored_.empty()) return std::move(restored_);
  stored_.begin()->second.fail(
      "is no tensor of this tower as graft runs it, and ignoring it could change the answers. Use "
      "a file that llama.cpp's converter wrote.",
      Fault::kExtraTensor);
}

}  // namespace graft::gguf
