#include "models/decoder_layer.h"

#include <utility>

namespace graft {

Branch::Branch(const WeightScope& scope, const LayerForm& form, const BranchNorms& names,
               const Block& block)
    : scale_(form.residual_scale) {
  if (names.input != nullptr) {
    input_norm_.emplace(scope / names.input, form.hidden_size, form.norm);
    scope.table->add_fold({&input_norm_->module(), block.readers()});
  }
  if (names.output != nullptr) {
    NormConfig norm = form.norm;
    norm.eps = form.output_norm_eps.value_or(norm.eps);
    output_norm_.emplace(scope / names.output, form.hidden_size, norm);
  }
}

void Branch::add(const Rows& rows, Tensor hidden, Tensor output) const {
  if (output_norm_) output = (*output_norm_)(rows, output);
  if (scale_ != 1) rows.backend->scale(output, scale_);
  rows.backend->add_to(hidden, output);
}

DecoderLayer::DecoderLayer(const WeightScope& scope, const LayerForm& form, LayerBlocks blocks)
    : blocks_(std::move(blocks)) {
  if (blocks_.mixer) mixer_branch_.emplace(scope, form, form.mixer, *blocks_.mixer);
  if (blocks_.mlp) mlp_branch_.emplace(scope, form, form.mlp, *blocks_.mlp);
}

Tensor DecoderLayer::mix(const Step& step, Tensor hidden, std::span<const Tensor> angles) const {
  if (!mixer_branch_) return {};
  return blocks_.mixer->mix(step, mixer_branch_->input(step.rows, hidden), angles);
}

Tensor DecoderLayer::mix_output_rows(const Step& step, Tensor hidden,
                                     std::span<const Tensor> angles) const {
  if (!mixer_branch_) return {};
  return blocks_.mixer->mix_output_rows(step, mixer_branch_->input(step.rows, hidden), angles);
}

void DecoderLayer::finish(const Rows& rows, Tensor hidden, Tensor mixed,
                          Tensor /*side_inputs*/) const {
  if (mixer_branch_) mixer_branch_->add(rows, hidden, blocks_.mixer->project(rows, mixed));
  if (mlp_branch_) {
    mlp_branch_->add(rows, hidden, (*blocks_.mlp)(rows, mlp_branch_->input(rows, hidden)));
  }
}

}  // namespace graft
