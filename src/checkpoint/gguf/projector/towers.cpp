// What llama.cpp's converter does to each family's tower, and how to undo it. A key that is left
// out takes transformers' default, which the published models keep.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/projector/tower_builder.h"

namespace graft::gguf {
namespace {

constexpr int kColors = 3;
constexpr const char* kPatchKernel = "v.patch_embd.weight";
constexpr const char* kPositionTable = "v.position_embd.weight";
constexpr const char* kScaleFactor = "projector.scale_factor";

// For a tower whose tiles all have one size.
void read_tile_size(TowerBuilder& tower) {
  const int side = tower.size("image_size");
  tower.vision["image_size"] = side;
  tower.processor["size"] = {{"height", side}, {"width", side}};
}

// The stored kernel is [outputs, colors, side, side], and the original [outputs, pixels * colors].
void put_colors_last(StoredTensor& kernel, int outputs, int num_pixels) {
  const int inputs = num_pixels * kColors;
  kernel = reorder_columns(reshaped(kernel, {outputs, inputs}),
                           parts_by_head(num_pixels, {1, 1, 1})(inputs));
}

// Gemma 4's tower wraps each projection, with the bounds to which it may clip.
void name_clipped_linears(TowerBuilder& tower, TowerBuilder::Names names) {
  const char* layers = "vision_tower.encoder.layers";
  const bool is_clipped = tower.has(in_tower_layer(0, "attn_q.input_min"));
  tower.vision["use_clipped_linears"] = is_clipped;
  for (const auto& [stored, name] : names) {
    tower.rename_layers(layers, {{stored, name + ".linear"}});
    for (const char* bound : {".input_min", ".input_max", ".output_min", ".output_max"}) {
      if (is_clipped) tower.rename_layers(layers, {{stored + bound, name + bound}});
    }
  }
}

void read_gemma4_processor(TowerBuilder& tower, int pooling) {
  tower.vision["pooling_kernel_size"] = tower.processor["pooling_kernel_size"] = pooling;
  tower.processor["patch_size"] = tower.size("patch_size");
  tower.assume("max_soft_tokens", 280);
}

// The kernel spans two frames, and is stored as one kernel for each.
void join_frames(TowerBuilder& tower) {
  const int outputs = tower.size("embedding_length");
  const int side = tower.size("patch_size", {}, kMaxCount);
  const auto by_plane = [&](const StoredTensor& frame) {
    frame.require_shape({outputs, kColors, side, side}, "Convert the projector again.");
    return reshaped(frame, {std::int64_t{outputs} * kColors, side, side});
  };
  StoredTensor& kernel = tower.at(kPatchKernel);
  kernel = join_rows(by_plane(kernel), by_plane(tower.take("v.patch_embd.weight.1")));
  kernel = reorder_rows(kernel, parts_by_head(outputs * kColors, {1, 1})(kernel.shape[0]));
  kernel = reshaped(kernel, {outputs, kColors, 2, side, side});
}

// What all of Qwen's towers share. The pixel counts are those of the published processors.
void read_qwen_tower(TowerBuilder& tower, int min_pixels, int max_pixels) {
  tower.read_encoder("depth", "num_heads");
  tower.vision["temporal_patch_size"] = 2;
  tower.vision["spatial_merge_size"] = tower.size("spatial_merge_size", 2);
  tower.processor["min_pixels"] =
      tower.size_or_assume("image_min_pixels", "min_pixels", min_pixels);
  tower.processor["max_pixels"] =
      tower.size_or_assume("image_max_pixels", "max_pixels", max_pixels);
  join_frames(tower);
  tower.fuse_qkv();
  tower.rename("visual", {{"v.patch_embd", "patch_embed.proj"}});
  tower.rename_layers(
      "visual.blocks",
      {{"ln1", "norm1"}, {"attn_qkv", "attn.qkv"}, {"attn_out", "attn.proj"}, {"ln2", "norm2"}});
}

void read_qwen2_or_2_5_tower(TowerBuilder& tower) {
  read_qwen_tower(tower, 56 * 56, 28 * 28 * 16384);
  tower.rename("visual.merger", {{"v.post_ln", "ln_q"}, {"mm.0", "mlp.0"}, {"mm.2", "mlp.2"}});
}

// InternVL's own layout, in which it is published and usually fine-tuned.
void name_internvl_chat(TowerBuilder& tower, bool has_qk_norm) {
  tower.fuse_qkv();
  tower.vision["qkv_bias"] = tower.has(in_tower_layer(0, "attn_qkv.bias"));
  tower.vision["qk_normalization"] = has_qk_norm;
  // This layout has the processor's settings in config.json.
  tower.processor["dynamic_image_size"] = true;
  tower.processor["min_dynamic_patch"] = tower.size("preproc_min_tiles", 1);
  tower.processor["max_dynamic_patch"] =
      tower.size_or_assume("preproc_max_tiles", "max_dynamic_patch", 12);
  tower.assume("use_thumbnail", true);
  tower.assume("ps_version", "v2");
  tower.config.update(tower.processor);

  const char* layers = "vision_model.encoder.layers";
  tower.rename("vision_model.embeddings", {{"v.class_embd", "class_embedding"},
                                           {"v.patch_embd", "patch_embedding"},
                                           {kPositionTable, "position_embedding"}});
  tower.rename_layers(layers, {{"ln1", "norm1"},
                               {"attn_qkv", "attn.qkv"},
                               {"attn_out", "attn.proj"},
                               {"ls1.weight", "ls1"},
                               {"ln2", "norm2"},
                               {"ffn_up", "mlp.fc1"},
                               {"ffn_down", "mlp.fc2"},
                               {"ls2.weight", "ls2"}});
  if (has_qk_norm) {
    tower.rename_layers(layers, {{"attn_q_norm", "attn.q_norm"}, {"attn_k_norm", "attn.k_norm"}});
  }
  tower.rename("mlp1", {{"mm.model.mlp.0", "0"}, {"mm.model.mlp.1", "1"}, {"mm.model.mlp.3", "3"}});
}

// transformers' layout, for a config.json that the user gave.
void name_internvl_hf(TowerBuilder& tower, bool has_qk_norm) {
  tower.processor["min_patches"] = tower.size("preproc_min_tiles", 1);
  tower.processor["max_patches"] = tower.size_or_assume("preproc_max_tiles", "max_patches", 12);

  const char* layers = "vision_tower.encoder.layer";
  tower.rename("vision_tower.embeddings", {{"v.class_embd", "cls_token"},
                                           {"v.patch_embd", "patch_embeddings.projection"},
                                           {kPositionTable, "position_embeddings"}});
  tower.rename_layers(layers, {{"ln1", "layernorm_before"},
                               {"attn_q", "attention.q_proj"},
                               {"attn_k", "attention.k_proj"},
                               {"attn_v", "attention.v_proj"},
                               {"attn_out", "attention.projection_layer"},
                               {"ls1.weight", "lambda_1"},
                               {"ln2", "layernorm_after"},
                               {"ffn_up", "mlp.fc1"},
                               {"ffn_down", "mlp.fc2"},
                               {"ls2.weight", "lambda_2"}});
  if (has_qk_norm) {
    tower.rename_layers(layers,
                        {{"attn_q_norm", "attention.q_norm"}, {"attn_k_norm", "attention.k_norm"}});
  }
  tower.rename("multi_modal_projector", {{"mm.model.mlp.0", "layer_norm"},
                                         {"mm.model.mlp.1", "linear_1"},
                                         {"mm.model.mlp.3", "linear_2"}});
}

}  // namespace

void read_gemma3_tower(TowerBuilder& tower) {
  tower.config["model_type"] = "gemma3";
  tower.read_encoder();
  tower.read_epsilon("layer_norm_eps");
  tower.read_activation("gelu_pytorch_tanh");
  read_tile_size(tower);
  const std::int64_t side =
      tower.size("image_size") / tower.size("patch_size") / tower.size(kScaleFactor, 4);
  tower.config["mm_tokens_per_image"] = side * side;

  StoredTensor& norm = tower.at("mm.soft_emb_norm.weight");
  norm = map_values(norm, [](float value) { return value - 1; });
  const std::string siglip = "vision_tower.vision_model";
  tower.rename(siglip, {{"v.patch_embd", "embeddings.patch_embedding"},
                        {"v.position_embd", "embeddings.position_embedding"},
                        {"v.post_ln", "post_layernorm"}});
  tower.rename_layers(siglip + ".encoder.layers", {{"ln1", "layer_norm1"},
                                                   {"attn_q", "self_attn.q_proj"},
                                                   {"attn_k", "self_attn.k_proj"},
                                                   {"attn_v", "self_attn.v_proj"},
                                                   {"attn_out", "self_attn.out_proj"},
                                                   {"ln2", "layer_norm2"},
                                                   {"ffn_up", "mlp.fc1"},
                                                   {"ffn_down", "mlp.fc2"}});
  tower.rename("multi_modal_projector",
               {{"mm.soft_emb_norm", "mm_soft_emb_norm"},
                {"mm.input_projection.weight", "mm_input_projection_weight"}});
}

void read_gemma4_tower(TowerBuilder& tower) {
  tower.config["model_type"] = "gemma4";
  tower.read_encoder();
  tower.read_epsilon("rms_norm_eps");
  const int head_dim = tower.extent(in_tower_layer(0, "attn_q_norm.weight"), 0);
  tower.vision.update(
      {{"head_dim", head_dim},
       {"num_key_value_heads", tower.extent(in_tower_layer(0, "attn_k.weight"), 0) / head_dim},
       {"position_embedding_size", tower.extent(kPositionTable, 1)},
       {"standardize", tower.has("v.std_scale")}});
  read_gemma4_processor(tower, tower.size_or_assume(kScaleFactor, "pooling_kernel_size", 3));

  const int outputs = tower.size("embedding_length");
  const int side = tower.size("patch_size", {}, kMaxCount);
  StoredTensor& kernel = tower.at(kPatchKernel);
  kernel.require_shape({outputs, kColors, side, side}, "Convert the projector again.");
  put_colors_last(kernel, outputs, side * side);
  tower.rename("vision_tower.patch_embedder",
               {{"v.patch_embd", "input_proj"}, {kPositionTable, "position_embedding_table"}});
  name_clipped_linears(tower, {{"attn_q", "self_attn.q_proj"},
                               {"attn_k", "self_attn.k_proj"},
                               {"attn_v", "self_attn.v_proj"},
                               {"attn_out", "self_attn.o_proj"},
                               {"ffn_gate", "mlp.gate_proj"},
                               {"ffn_up", "mlp.up_proj"},
                               {"ffn_down", "mlp.down_proj"}});
  tower.rename_layers("vision_tower.encoder.layers",
                      {{"ln1", "input_layernorm"},
                       {"attn_q_norm", "self_attn.q_norm"},
                       {"attn_k_norm", "self_attn.k_norm"},
                       {"attn_post_norm", "post_attention_layernorm"},
                       {"ln2", "pre_feedforward_layernorm"},
                       {"ffn_post_norm", "post_feedforward_layernorm"}});
  tower.rename_if_present("vision_tower",
                          {{"v.std_bias", "std_bias"}, {"v.std_scale", "std_scale"}});
  tower.rename("embed_vision", {{"mm.input_projection", "embedding_projection"}});
}

// Gemma 4 12B's. Its patch is a whole token, whose side only the kernel tells.
void read_gemma4_embedder(TowerBuilder& tower) {
  tower.config["model_type"] = "gemma4_unified";
  tower.read_epsilon("rms_norm_eps");
  const int outputs = tower.size("embedding_length");
  const int num_pixels = tower.extent(kPatchKernel, 1) / kColors;
  const int num_positions = tower.extent(kPositionTable, 1);
  tower.vision.update({{"patch_size", tower.size("patch_size")},
                       {"mm_embed_dim", outputs},
                       {"mm_posemb_size", num_positions}});
  read_gemma4_processor(tower, static_cast<int>(std::sqrt(num_pixels)) / tower.size("patch_size"));

  const int inputs = num_pixels * kColors;
  tower.at(kPatchKernel).require_shape({outputs, inputs}, "Convert the projector again.");
  put_colors_last(tower.at(kPatchKernel), outputs, num_pixels);
  for (const char* name : {"v.patch_norm.1.weight", "v.patch_norm.1.bias"}) {
    tower.at(name) = reorder_rows(tower.at(name), parts_by_head(num_pixels, {1, 1, 1})(inputs));
  }
  // The first two axes are swapped.
  StoredTensor& table = tower.at(kPositionTable);
  table.require_shape({2, num_positions, outputs}, "Convert the projector again.");
  table = reshaped(table, {std::int64_t{2} * num_positions, outputs});
  table = reorder_rows(table, parts_by_head(num_positions, {1, 1})(table.shape[0]));
  table = reshaped(table, {num_positions, 2, outputs});
  tower.rename("vision_embedder", {{"v.patch_norm.1", "patch_ln1"},
                                   {"v.patch_embd", "patch_dense"},
                                   {"v.patch_norm.2", "patch_ln2"},
                                   {kPositionTable, "pos_embedding"},
                                   {"v.patch_norm.3", "pos_norm"}});
  tower.rename("embed_vision", {{"mm.input_projection", "embedding_projection"}});
}

void read_qwen2_tower(TowerBuilder& tower) {
  tower.config["model_type"] = "qwen2_vl";
  read_qwen2_or_2_5_tower(tower);
  const int width = tower.size("embedding_length");
  tower.vision["embed_dim"] = width;
  tower.vision["mlp_ratio"] = tower.vision["intermediate_size"].get<int>() / width;
  tower.rename_layers("visual.blocks", {{"ffn_up", "mlp.fc1"}, {"ffn_down", "mlp.fc2"}});
}

void read_qwen2_5_tower(TowerBuilder& tower) {
  tower.config["model_type"] = "qwen2_5_vl";
  read_qwen2_or_2_5_tower(tower);
  tower.read_activation("gelu");
  tower.vision["window_size"] = tower.size_or_assume("window_size", "window_size", 112);
  const int period = tower.size("n_wa_pattern");
  Json& full = tower.vision["fullatt_block_indexes"] = Json::array();
  for (int layer = period - 1; layer < tower.size("block_count"); layer += period) {
    full.push_back(layer);
  }
  tower.rename_layers(
      "visual.blocks",
      {{"ffn_gate", "mlp.gate_proj"}, {"ffn_up", "mlp.up_proj"}, {"ffn_down", "mlp.down_proj"}});
}

// Qwen3-VL's and Qwen3.5's, which the decoder tells apart.
void read_qwen3_tower(TowerBuilder& tower) {
  read_qwen_tower(tower, 256 * 256, 4096 * 4096);
  tower.vision["num_position_embeddings"] = tower.extent(kPositionTable, 0);
  tower.rename_layers("visual.blocks",
                      {{"ffn_up", "mlp.linear_fc1"}, {"ffn_down", "mlp.linear_fc2"}});
  tower.rename("visual", {{"v.position_embd", "pos_embed"},
                          {"v.post_ln", "merger.norm"},
                          {"mm.0", "merger.linear_fc1"},
                          {"mm.2", "merger.linear_fc2"}});
  // The file numbers DeepStack's mergers by the layers that they read.
  Json& taps = tower.vision["deepstack_visual_indexes"] = Json::array();
  for (int layer = 0; layer < tower.size("block_count"); ++layer) {
    const std::string stored = fmt::format("v.deepstack.{}.", layer);
    if (!tower.has(stored + "fc1.weight")) continue;
    tower.rename(fmt::format("visual.deepstack_merger_list.{}", taps.size()),
                 {{stored + "norm", "norm"},
                  {stored + "fc1", "linear_fc1"},
                  {stored + "fc2", "linear_fc2"}});
    taps.push_back(layer);
  }
}

void read_llama4_tower(TowerBuilder& tower) {
  tower.config["model_type"] = "llama4";
  tower.read_encoder();
  read_tile_size(tower);
  tower.vision["pixel_shuffle_ratio"] = 1.0 / tower.size(kScaleFactor, 2);
  tower.vision["projector_output_dim"] = tower.extent("mm.model.mlp.2.weight", 0);
  tower.assume("max_patches", 16);
  tower.rename("vision_model", {{"v.patch_embd", "patch_embedding.linear"},
                                {"v.class_embd", "class_embedding"},
                                {kPositionTable, "positional_embedding_vlm"},
                                {"v.pre_ln", "layernorm_pre"},
                                {"v.post_ln", "layernorm_post"},
                                {"mm.model.mlp.1", "vision_adapter.mlp.fc1"},
                                {"mm.model.mlp.2", "vision_adapter.mlp.fc2"}});
  // Converters that know Gemma 4 give this norm the name of Gemma's.
  const char* mlp_norm = tower.has(in_tower_layer(0, "ln2.weight")) ? "ln2" : "attn_post_norm";
  tower.rename_layers("vision_model.model.layers", {{"ln1", "input_layernorm"},
                                                    {"attn_q", "self_attn.q_proj"},
                                                    {"attn_k", "self_attn.k_proj"},
                                                    {"attn_v", "self_attn.v_proj"},
                                                    {"attn_out", "self_attn.o_proj"},
                                                    {mlp_norm, "post_attention_layernorm"},
                                                    {"ffn_up", "mlp.fc1"},
                                                    {"ffn_down", "mlp.fc2"}});
  tower.rename("multi_modal_projector", {{"mm.model.fc", "linear_1"}});
}

void read_internvl_tower(TowerBuilder& tower) {
  const bool is_hf = tower.model.find<std::string>("model_type") == "internvl";
  tower.config["model_type"] = is_hf ? "internvl" : "internvl_chat";
  tower.config["downsample_ratio"] = 1.0 / tower.size(kScaleFactor, 2);
  tower.read_encoder();
  tower.read_epsilon("layer_norm_eps");
  tower.read_activation("gelu");
  read_tile_size(tower);
  tower.vision["norm_type"] = tower.has(in_tower_layer(0, "ln1.bias")) ? "layer_norm" : "rms_norm";
  const bool has_qk_norm = tower.has(in_tower_layer(0, "attn_q_norm.weight"));
  (is_hf ? name_internvl_hf : name_internvl_chat)(tower, has_qk_norm);
}

void read_pixtral_tower(TowerBuilder& tower) {
  if (!tower.has("mm.patch_merger.weight")) {
    tower.metadata().fail("projector_type",
                          "is pixtral, but there is no patch merger. graft runs Mistral 3's tower, "
                          "and not Pixtral 12B's. Serve only text with --language-model-only.",
                          Fault::kUnsupported);
  }
  tower.config.update({{"model_type", "mistral3"},
                       {"spatial_merge_size", tower.size("spatial_merge_size", 2)},
                       {"multimodal_projector_bias", tower.has("mm.1.bias")}});
  tower.read_encoder();
  tower.read_activation("gelu");
  if (const auto theta = tower.metadata().find<double>("rope.freq_base")) {
    tower.vision["rope_theta"] = *theta;
  }
  tower.processor["size"] = {
      {"longest_edge", tower.size("preproc_image_size", tower.size("image_size"))}};

  for (int layer = 0; layer < tower.size("block_count"); ++layer) {
    for (const char* part : {"attn_q.weight", "attn_k.weight"}) {
      const std::string name = in_tower_layer(layer, part);
      const Order order =
          paired_rows_order(tower.extent(name, 0), tower.size("attention.head_count"));
      tower.at(name) = reorder_rows(tower.at(name), order);
    }
  }
  tower.skip("v.token_embd.img_break", "the language model embeds that token");
  tower.rename("vision_tower", {{"v.patch_embd", "patch_conv"}, {"v.pre_ln", "ln_pre"}});
  tower.rename_layers("vision_tower.transformer.layers", {{"ln1", "attention_norm"},
                                                          {"attn_q", "attention.q_proj"},
                                                          {"attn_k", "attention.k_proj"},
                                                          {"attn_v", "attention.v_proj"},
                                                          {"attn_out", "attention.o_proj"},
                                                          {"ln2", "ffn_norm"},
                                                          {"ffn_gate", "feed_forward.gate_proj"},
                                                          {"ffn_up", "feed_forward.up_proj"},
                                                          {"ffn_down", "feed_forward.down_proj"}});
  tower.rename("multi_modal_projector", {{"mm.input_norm", "norm"},
                                         {"mm.patch_merger", "patch_merger.merging_layer"},
                                         {"mm.1", "linear_1"},
                                         {"mm.2", "linear_2"}});
}

}  // namespace graft::gguf
