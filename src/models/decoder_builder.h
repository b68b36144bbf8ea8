#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layers/experts.h"
#include "layers/self_attention.h"
#include "models/decoder.h"
#include "models/settings.h"

namespace graft {

// What a family builds its decoder from.
struct FamilyParts {
  Config config;      // the decoder's own
  WeightScope scope;  // holds embed_tokens and layers
  CachePlan* cache_plan;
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
  bool norms_add_one = false;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
};

// Reads the config settings that all families share, and builds the layers that most of them use.
// Every method throws CheckpointError.
struct DecoderBuilder {
  DecoderBuilder(const FamilyParts& family, const DecoderDefaults& defaults);

  [[nodiscard]] WeightScope layer(int index) const { return parts.scope / "layers" / index; }

  // Gives the attention's projections a bias if `attention_bias` says so.
  void read_attention_bias();
  // Reads the config's one RoPE.
  void read_rope(const RopeDefaults& defaults = {});
  // Sizes for experts, under the keys that a family uses.
  [[nodiscard]] ExpertsConfig experts(int num_experts, const char* picks_key,
                                      std::optional<int> default_picks, int width) const;

  [[nodiscard]] std::unique_ptr<SelfAttention> self_attn(int index,
                                                         const AttentionConfig& config) const;
  [[nodiscard]] std::unique_ptr<FeedForward> mlp(const WeightScope& scope, int width,
                                                 bool has_bias = false) const;

  // Appends an ordinary layer.
  void add_layer(std::unique_ptr<TokenMixer> mixer, std::unique_ptr<FeedForward> feed_forward);
  // Appends all layers as Llama has them. Those marked in `is_sliding` see only `window` tokens.
  void add_dense_layers(bool mlp_bias = false, std::optional<int> window = {},
                        const std::vector<bool>& is_sliding = {});

  FamilyParts parts;
  DecoderSpec spec;
  int num_layers;
  int intermediate_size = 0;
  int max_position_embeddings;
  Activation activation;
  AttentionConfig attention;  // what the layers' attention has in common
};

// Reads the keys that shape the heads. `defaults` has a value for each.
HeadShape read_heads(const Config& config, const HeadShape& defaults);
// Fails, naming one of the keys, if attention cannot run on such heads.
void require_sound_heads(const Config& config, const HeadShape& heads, const char* kv_heads_key,
                         const char* head_dim_key);

}  // namespace graft
