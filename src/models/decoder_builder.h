#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layers/experts.h"
#include "layers/mlp.h"
#include "layers/self_attention.h"
#include "models/decoder.h"
#include "models/settings.h"

namespace graft {

// What a family builds its decoder from.
struct FamilyParts {
  Config config;      // the decoder's own
  WeightScope scope;  // holds the embedding and the layers
  CachePlan* cache_plan;
  std::optional<int> max_model_len;  // as the user set it
  int first_layer = 0;               // the number in the name of layer 0
};

// The keys of config.json that some families spell differently.
struct DecoderKeys {
  const char* hidden_size = "hidden_size";
  const char* num_hidden_layers = "num_hidden_layers";
  const char* num_attention_heads = "num_attention_heads";
  const char* max_position_embeddings = "max_position_embeddings";
  const char* norm_eps = "rms_norm_eps";
  const char* activation = "hidden_act";  // null: the family has no such key
};

// What transformers assumes, family by family, for a key that config.json leaves out.
struct DecoderDefaults {
  int vocab_size = 0;
  int hidden_size = 4096;
  std::optional<int> intermediate_size;  // unset: the family has no such key
  int num_hidden_layers = 32;
  int num_attention_heads = 32;
  std::optional<int> num_key_value_heads;  // unset: as many as heads
  std::optional<int> head_dim;             // unset: hidden size over heads
  int max_position_embeddings = 0;
  double rms_norm_eps = 1e-6;
  NormKind norm_kind = NormKind::kRms;
  const char* activation = "silu";
  DecoderKeys keys;
};

// Reads the config settings that all families share, and builds the layers that most of them use.
// Every method throws CheckpointError.
struct DecoderBuilder {
  DecoderBuilder(const FamilyParts& family, const DecoderDefaults& defaults);

  [[nodiscard]] WeightScope layer(int index) const {
    return parts.scope / layers_name / (parts.first_layer + index);
  }

  // Gives the attention's projections a bias if `attention_bias` says so.
  void read_attention_bias(bool fallback = false);
  // Reads the config's one RoPE.
  void read_rope(const RopeDefaults& defaults = {});
  // Reads RoPE 0 for the layers with full attention, and RoPE 1 for those that slide.
  void read_full_and_sliding_ropes(const RopeDefaults& full, const RopeDefaults& sliding);
  [[nodiscard]] RopeConfig rope_from(const Config& object, const RopeDefaults& defaults) const;
  // Sizes for experts, under the keys that a family uses.
  [[nodiscard]] ExpertsConfig experts(int num_experts, const char* picks_key,
                                      std::optional<int> default_picks, int width) const;

  // Starts a layer's attention from a copy of `attention`.
  [[nodiscard]] AttentionBuilder self_attn(int index, const char* name = "self_attn") const;
  [[nodiscard]] std::unique_ptr<FeedForward> mlp(const WeightScope& scope, int width,
                                                 bool has_bias = false) const;
  // The layer's "mlp", of intermediate_size.
  [[nodiscard]] std::unique_ptr<FeedForward> mlp(int index, bool has_bias = false) const {
    return mlp(layer(index) / "mlp", intermediate_size, has_bias);
  }

  // Appends a layer of the shape `layer_form`.
  void add_layer(LayerBlocks blocks);

  FamilyParts parts;
  DecoderSpec spec;
  int num_layers;
  int intermediate_size = 0;
  int max_position_embeddings;
  Activation activation;

  // These apply to the layers that are built after they are set.
  const char* layers_name = "layers";
  LayerForm layer_form;
  MlpNames mlp_names;
  AttentionConfig attention;
  bool qkv_bias = false;
  bool o_bias = false;
};

// Reads the keys that shape the heads. `defaults` has a value for each.
HeadShape read_heads(const Config& config, const HeadShape& defaults);
// Fails, naming one of the keys, if attention cannot run on such heads.
void require_sound_heads(const Config& config, const HeadShape& heads, const char* kv_heads_key,
                         const char* head_dim_key);

}  // namespace graft
