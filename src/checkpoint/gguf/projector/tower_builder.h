#pragma once

#include <array>
#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/config_sizes.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/layout.h"

namespace graft::gguf {

// Makes, out of a projector file, what Hugging Face's checkpoint has for images: the keys of
// config.json, the processor's settings, and the tensors. It reads no tensor's values. Every
// failure is a CheckpointError.
class TowerBuilder {
 public:
  // Each name in the file (first) with Hugging Face's (second), for a module or a bare tensor.
  using Names = std::initializer_list<std::pair<std::string, std::string>>;

  // `model_config` is the config.json of the model that the tower is for.
  TowerBuilder(const GgufFile& file, const Config& model_config);

  // The keys under "clip.", such as "vision.patch_size".
  [[nodiscard]] const Config& metadata() const { return metadata_; }
  // A size under "clip.vision.", as read_size() has it.
  [[nodiscard]] int size(std::string_view key, std::optional<int> fallback = {},
                         int most = kMaxWidth) const;
  // The same, or else `published`, which is then listed in `assumed` as the value of `name`.
  int size_or_assume(std::string_view key, std::string_view name, int published);
  // Sets a key of `processor` that no file holds, and lists it in `assumed`.
  void assume(const char* setting, const Json& published);

  // Set the sizes of an encoder in `vision`, and its norms' epsilon.
  void read_encoder(const char* layers_key = "num_hidden_layers",
                    const char* heads_key = "num_attention_heads");
  void read_epsilon(const char* key);
  // Sets hidden_act. The file tells only whether it is SiLU, or some kind of GELU.
  void read_activation(const char* gelu);

  // These take a tensor's whole name in the file, until it is renamed.
  [[nodiscard]] bool has(std::string_view name) const { return stored_.contains(name); }
  StoredTensor& at(const std::string& name);
  // The extent of an axis, counted in values.
  int extent(const std::string& name, int axis);
  StoredTensor take(const std::string& name);

  // Joins each layer's attn_q, attn_k and attn_v into attn_qkv.
  void fuse_qkv();
  // Hugging Face's names are relative to `scope`. The first two fail if a tensor is missing.
  void rename(std::string_view scope, Names names);
  void rename_layers(std::string_view scope, Names names);
  void rename_if_present(std::string_view scope, Names names);
  // Skips the tensors whose names begin with `prefix`. `reason` is as in Ledger::skip.
  void skip(std::string_view prefix, const char* reason);

  // Fails if a tensor was neither renamed nor skipped.
  RestoredTensors finish();

  const Config& model;
  Json config = Json::object();  // the keys of config.json but for the decoder's and the tower's
  Json vision = Json::object();  // its vision_config
  Json processor = Json::object();
  std::vector<std::string> assumed;  // such as "max_patches = 16"

 private:
  [[nodiscard]] int num_layers() const;
  [[noreturn]] void refuse_missing(const std::string& name) const;
  void unswap_mlps();
  bool rename_one(const std::string& stored, const std::string& name);

  Config metadata_;
  std::map<std::string, StoredTensor, std::less<>> stored_;
  RestoredTensors restored_;
};

// The name of a tensor or module of a layer, such as "v.blk.3.attn_q".
std::string in_tower_layer(int layer, std::string_view name);

// One value of clip.projector_type.
struct TowerType {
  std::string_view name;
  void (*read)(TowerBuilder& tower);
  std::array<std::string_view, 4> architectures;  // of the decoders that it may feed
  std::string_view token;                         // whose embeddings an image replaces
  const char* token_key;                          // where config.json has that token's id
};

// Fails unless the file is a projector with a tower that graft runs.
const TowerType& find_tower_type(const GgufFile& file);

// towers.cpp has one of these for each projector type.
void read_gemma3_tower(TowerBuilder& tower);
void read_gemma4_tower(TowerBuilder& tower);
void read_gemma4_embedder(TowerBuilder& tower);
void read_qwen2_tower(TowerBuilder& tower);
void read_qwen2_5_tower(TowerBuilder& tower);
void read_qwen3_tower(TowerBuilder& tower);
void read_llama4_tower(TowerBuilder& tower);
void read_internvl_tower(TowerBuilder& tower);
void read_pixtral_tower(TowerBuilder& tower);

}  // namespace graft::gguf
