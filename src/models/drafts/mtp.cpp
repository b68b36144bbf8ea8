// Multi-token prediction: one more decoder layer, which was trained with the model and is stored in
// its checkpoint.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "models/drafts/draft_network.h"
#include "models/families.h"

namespace graft {
namespace {

// Where a checkpoint keeps its head.
struct MtpLayout {
  // If so, the head is the decoder layer after the last, and the other parts are inside it.
  bool follows_last_layer = false;
  const char* layer_settings;  // what makes the family build the head's layer as its only one
  const char* embedding_norm;
  const char* state_norm;
  const char* projection;
  const char* last_norm;
};

constexpr MtpLayout kQwenMtp = {false,
                                R"({"num_hidden_layers": 1, "layer_types": ["full_attention"],
                                    "mlp_only_layers": [], "decoder_sparse_step": 1})",
                                "pre_fc_norm_embedding",
                                "pre_fc_norm_hidden",
                                "fc",
                                "norm"};
constexpr MtpLayout kDeepSeekMtp = {
    true,      R"({"num_hidden_layers": 1, "first_k_dense_replace": 0})",
    "enorm",   "hnorm",
    "eh_proj", "shared_head.norm"};

struct MtpFamily {
  std::string_view model_type;
  DecoderSpec (*make)(const FamilyParts& parts);
  const MtpLayout* layout;
};

constexpr std::array kMtpFamilies = {
    MtpFamily{"qwen3_5", make_qwen3_5, &kQwenMtp},
    MtpFamily{"qwen3_5_text", make_qwen3_5, &kQwenMtp},
    MtpFamily{"qwen3_5_moe", make_qwen3_5_moe, &kQwenMtp},
    MtpFamily{"qwen3_5_moe_text", make_qwen3_5_moe, &kQwenMtp},
    MtpFamily{"qwen3_next", make_qwen3_next, &kQwenMtp},
    MtpFamily{"deepseek_v3", make_deepseek_v3, &kDeepSeekMtp},
    MtpFamily{"glm4_moe", make_glm4_moe, &kDeepSeekMtp},
};

class MtpHead final : public DraftNetwork {
 public:
  MtpHead(DecoderSpec spec, const WeightScope& scope, const MtpLayout& layout,
          const DraftTarget& target, int num_target_layers)
      : embed_tokens_(target.embedding),
        embedding_norm_(scope / layout.embedding_norm, spec.hidden_size, spec.norm),
        state_norm_(scope / layout.state_norm, spec.hidden_size, spec.norm),
        projection_(scope / layout.projection, spec.hidden_size, 2 * spec.hidden_size, false),
        rope_(spec.ropes.front(), scope.table->backend()),
        layer_(std::move(spec.layers.front())),
        last_norm_(scope / layout.last_norm, spec.hidden_size, spec.norm),
        lm_head_(target.head()) {
    // Without this tap, the target's last layer would skip most of a prompt's rows.
    shape_ = {.num_embeddings = target.embedding.rows,
              .has_grid_positions = !spec.ropes.front().axes.empty(),
              .tap_depths = {Taps::kAfterLastNorm},
              .tap_cost = 1.0 / num_target_layers};
  }

  [[nodiscard]] Tensor forward(const Step& step, Tensor state) const override {
    const Rows& rows = step.rows;
    const std::array inputs = {embedding_norm_(rows, embed_tokens_(rows, step.tokens)),
                               state_norm_(rows, state)};
    const Tensor hidden = projection_(rows, join_columns(rows, inputs));
    const Tensor mixed = layer_->mix_output_rows(step, hidden, std::array{rope_.angles(step)});
    const Tensor kept = step.keep_output_rows(hidden);
    if (kept.rows == 0) return kept;
    layer_->finish(step.output_rows, kept, mixed, {});
    return last_norm_(step.output_rows, kept);
  }

  [[nodiscard]] Tensor logits(const Rows& rows, Tensor state) const override {
    return lm_head_(rows, state);
  }

 private:
  Embedding embed_tokens_;
  RmsNorm embedding_norm_, state_norm_;
  Linear projection_;
  Rope rope_;
  std::unique_ptr<DecoderLayer> layer_;
  RmsNorm last_norm_;
  Linear lm_head_;
};

const MtpFamily& find_mtp_family(const Config& config) {
  const auto model_type = config.require<std::string>("model_type");
  std::vector<std::string_view> known;
  for (const MtpFamily& family : kMtpFamilies) {
    if (family.model_type == model_type) return family;
    known.push_back(family.model_type);
  }
  config.fail("model_type",
              fmt::format("is '{}', but graft runs only the MTP heads of {}. Use another method.",
                          printable(model_type), fmt::join(known, ", ")),
              Fault::kUnsupported);
}

}  // namespace

std::unique_ptr<DraftNetwork> make_mtp_head(const ModelParts& parts, const DraftTarget& target) {
  const MtpFamily& family = find_mtp_family(target.config);
  const MtpLayout& layout = *family.layout;
  const Config config = decoder_config_of(target.config);
  const int num_layers = read_size(config, "num_hidden_layers", {}, kMaxCount);
  const FamilyParts layer_parts{config.patched(layout.layer_settings, "the MTP head's layer"),
                                {&parts.modules, layout.follows_last_layer ? "model" : "mtp"},
                                &parts.cache_plan,
                                parts.max_model_len,
                                layout.follows_last_layer ? num_layers : 0};
  const WeightScope scope =
      layout.follows_last_layer ? layer_parts.scope / "layers" / num_layers : layer_parts.scope;
  if (const Ledger& ledger = parts.modules.ledger(); !ledger.has_module(scope.name)) {
    throw CheckpointError(fmt::format(
        "{}: no tensor of an MTP head ('{}.*') is there to read. Fine-tuning and quantizing often "
        "drop it, and it is not read from GGUF files. Name the original checkpoint as \"model\".",
        ledger.source(), scope.name));
  }
  return std::make_unique<MtpHead>(family.make(layer_parts), scope, layout, target, num_layers);
}

}  // namespace graft
