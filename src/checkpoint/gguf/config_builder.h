#pragma once

#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/config_sizes.h"
#include "checkpoint/stored_tensor.h"

namespace graft::gguf {

// Makes the config.json that a GGUF model was converted from, out of its architecture's metadata
// and its tensors' names. It records which keys were read. Every failure is a CheckpointError.
class ConfigBuilder {
 public:
  // Reads the keys that all architectures have. `tensors` must outlive the builder.
  ConfigBuilder(Config metadata, const std::vector<StoredTensor>& tensors, bool has_values);

  // Nothing if the key is absent. T is as in Config.
  template <class T>
  std::optional<T> find(const char* key) {
    read_.insert(key);
    return metadata_.find<T>(key);
  }
  // A size, as read_size() has it.
  int size(const char* key, std::optional<int> fallback = {}, int most = kMaxWidth);
  // Sets each of the config's keys (second) that has its key in the metadata (first).
  void copy(std::initializer_list<std::pair<const char*, const char*>> keys);
  // For keys that repeat others, or that describe what graft does not run.
  void ignore(std::initializer_list<const char*> keys) { read_.insert(keys.begin(), keys.end()); }
  // Fails if the key has another value.
  void expect(const char* key, const Json& only);
  // Fails with "<key> is <value>, which graft does not compute ...".
  [[noreturn]] void refuse(std::string_view key) const;

  // A value for each layer, from an array or from one number for all.
  std::vector<int> by_layer(const char* key, std::optional<int> fallback = {});
  // The one value of the layers that `is_chosen` marks. If it is empty, of those where it is not 0.
  int same_in_layers(const char* key, std::optional<int> fallback = {},
                     const std::vector<bool>& is_chosen = {});
  // A flag for each layer, from an array or from a period, whose last layer alone is not flagged.
  std::vector<bool> pattern(const char* key, int period);
  // Sets layer_types to `other` where a layer is flagged, and to full_attention elsewhere.
  void set_layer_types(const char* other, const std::vector<bool>& is_other);

  // Null if the file has no such tensor.
  [[nodiscard]] const StoredTensor* tensor(std::string_view name) const;
  // Whether a layer, or with no index any layer, has a tensor such as "attn_q.bias".
  [[nodiscard]] bool layer_has(std::string_view name, std::optional<int> layer = {}) const;
  // The values of a tensor that holds settings, if it is there. Ones, if only headers may be read.
  [[nodiscard]] std::optional<std::vector<float>> values(const std::string& name) const;
  [[noreturn]] void refuse_values(const std::string& name) const;

  // Each reads a group of keys into `config`, under Llama's names.
  void read_heads();
  void read_rope(double default_theta = 1e4);
  // Those two, with the MLP's width and the norms' epsilon.
  void read_decoder(double default_theta = 1e4);
  // Sets attention_bias and mlp_bias if there are such tensors.
  void read_biases();
  // Sets sliding_window, to null if there is none.
  std::optional<int> read_window();

  // Fails if a key was not read that could change the answers.
  Json finish();

  Json config;  // the decoder's
  // The model_type of a multimodal model that would hold `config`. Adapters for it may have tensors
  // for its towers, which only such a model knows to skip.
  std::string wrapper;
  int num_layers = 0;  // without those of a draft head
  int hidden_size = 0;
  int head_dim = 0;  // after read_heads()

 private:
  void read_rope_scaling(Json& rope);

  Config metadata_;
  std::map<std::string_view, const StoredTensor*> tensors_;
  bool has_values_;
  std::set<std::string, std::less<>> read_;
};

}  // namespace graft::gguf
