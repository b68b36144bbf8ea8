#include "lora/rebase/fit_scales.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "checkpoint/arrangement.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/module_names.h"
#include "lora/matrices.h"
#include "lora/module_roles.h"
#include "lora/rebase/fit_fold.h"
#include "quant/module_view.h"

namespace graft {
namespace {

using Verdict = ChannelScales::Verdict;

// Enough rows to estimate a scale to within 1 or 2% from 4-bit weights.
constexpr int kFitRows = 128;
// Below this F16 is subnormal, so the ratio of two norm weights is unreliable.
constexpr float kSmallestNormWeight = 0x1p-14F;
// Two roundings of one number to BF16 or F16 differ by less than this relative error.
constexpr float kRounding = 0x1p-7F;
// Unrelated weights leave a residual of 1.
constexpr double kUnrelated = 0.8;

// Rows that another fold has rescaled are of no use.
int rows_to_fit(const Module& module) {
  return std::min(kFitRows, module.first_folded_row > 0 ? module.first_folded_row : module.rows);
}

// The original model that the checkpoint was quantized from, or an excerpt of it. The read_
// functions return nothing if it has no module with the served module's name and shape.
class Original {
 public:
  Original(const Checkpoint& checkpoint, const ModuleTable& served)
      : served_(served),
        ledger_(checkpoint.map_tensors()),
        reader_(checkpoint.side_configs, checkpoint.config, "", *ledger_) {}

  [[nodiscard]] bool has(const Module& module) const { return find(module).has_value(); }

  // The effective weight: 1 + w for a norm that adds one.
  [[nodiscard]] std::optional<std::vector<float>> read_norm(const Module& module) const {
    const auto spec = find(module);
    const StoredTensor* weight = spec ? ledger_->find(spec->name + ".weight") : nullptr;
    if (weight == nullptr || weight->shape != Shape{module.rows}) return std::nullopt;
    return shifted(restored(*weight), module.adds_one ? 1 : 0).to_floats();
  }

  // At most kFitRows rows.
  [[nodiscard]] std::optional<CanonicalWeight> read_rows(const Module& module) const {
    const auto spec = find(module);
    if (!spec) return std::nullopt;
    const StoredTensor* weight = ledger_->find(spec->name + ".weight");
    // bitsandbytes can pack its codes into one column of floats.
    if (weight == nullptr || !is_plain_float(weight->dtype) || weight->shape.size() != 2 ||
        weight->shape[1] == 1 || module.is_conv1d()) {
      CanonicalWeight rows = leading_rows(reader_.read(*spec).weight, rows_to_fit(module));
      reader_.release(*spec);
      return rows;
    }
    if (weight->shape[1] != module.cols || weight->shape[0] < rows_to_fit(module) ||
        weight->shape[0] > module.rows)
      return std::nullopt;
    StoredTensor part = restored(*weight);
    part.shape[0] = rows_to_fit(module);
    part.bytes = part.bytes.first(product(part.shape[0], module.cols, size_of(part.dtype)));
    return dense_weight(part);
  }

 private:
  // The original may have been saved under another model class's names, or with its experts fused.
  [[nodiscard]] std::optional<ModuleSpec> find(const Module& module) const {
    ModuleSpec spec = served_.spec_of(module);
    for (std::string& name : spellings_of(module.name)) {
      spec.name = std::move(name);
      if (ledger_->has_module(spec.name) || find_module_view(spec, *ledger_)) return spec;
    }
    return std::nullopt;
  }

  static CanonicalWeight leading_rows(const CanonicalWeight& weight, int rows) {
    std::vector<float> values(product(rows, weight.cols));
    for (int row = 0; row < rows; ++row)
      dequantize_row(weight, row, std::span(values).subspan(product(row, weight.cols)));
    return dense_weight(rows, weight.cols, values);
  }

  const ModuleTable& served_;
  std::unique_ptr<Ledger> ledger_;
  WeightReader reader_;
};

// When the fold's source is a norm, the scales are exact: original weight / served weight.
FoldSample::Fit fit_norm(const FoldSample& sample, std::span<const float> original,
                         std::span<const float> served) {
  FoldSample::Fit fit = sample.fit();
  bool are_equal = true;
  for (std::size_t i = 0; i < served.size(); ++i) {
    const float ratio = original[i] / served[i];
    if (std::abs(served[i]) < kSmallestNormWeight || !std::isnormal(ratio) || ratio < 0) continue;
    fit.scales[i] = ratio;
    are_equal &= std::abs(ratio - 1) <= kRounding;
  }
  // Fine-tuning changes norms too, but with no matching change in the target's columns. So the
  // ratios count as scales only if they reduce the residual.
  const std::vector<float> ones(served.size(), 1.0F);
  fit.is_noise = are_equal || sample.residual(fit.scales) >= sample.residual(ones);
  return fit;
}

class Fitter {
 public:
  Fitter(const std::filesystem::path& folder, const ModuleTable& model)
      : original_(open_checkpoint({folder}), model), model_(model) {}

  ChannelScales fit() {
    for (const Fold& fold : model_.folds()) {
      if (const Module* missing = add(fold)) {
        return result(
            Verdict::kOtherModel,
            fmt::format("The original is another model: it has no '{}' of this checkpoint's shape.",
                        missing->name));
      }
    }
    const std::size_t count = std::max<std::size_t>(1, num_compared_);
    const double residual = residuals_ / static_cast<double>(count);
    const double rounding = rounding_residuals_ / static_cast<double>(count);
    // GPTQ and clipping add error beyond round-to-nearest, so allow 3x its residual, within bounds.
    if (residual > std::clamp(3 * rounding, 0.25, kUnrelated)) {
      return result(Verdict::kOtherModel,
                    fmt::format("The original is another model: its weights differ from this "
                                "checkpoint's by {:.0f}% in any scales, "
                                "where rounding explains {:.0f}%.",
                                100 * residual, 100 * rounding));
    }
    const std::size_t num_rescaled = by_module_.size() - num_unfitted_;
    std::string summary = fmt::format(
        "The checkpoint has rescaled channels in {} of {} places, and "
        "otherwise differs from the original by {:.1f}%.",
        num_rescaled, model_.folds().size(), 100 * residual);
    if (num_unfitted_ > 0) summary += fmt::format(" {} places could not be fitted.", num_unfitted_);
    return result(num_rescaled == 0 ? Verdict::kUnchanged : Verdict::kRescaled, std::move(summary));
  }

 private:
  // Returns the module that the original lacks, if any.
  const Module* add(const Fold& fold) {
    const Module& source = *fold.source;
    const Module& target = *fold.targets.front();
    // An excerpt may leave experts out, and a text-only class has no tower.
    if ((target.num_experts > 0 || !is_in_decoder(target, model_)) && !original_.has(target)) {
      leave_unfitted(source);
      return nullptr;
    }
    std::optional<std::vector<float>> norm;
    if (source.kind == Module::Kind::kNorm) {
      norm = original_.read_norm(source);
      if (!norm) return &source;
    }
    const auto rows = original_.read_rows(target);
    if (!rows) return &target;
    const FoldSample sample(fold, *rows, model_.read(target).weight);
    model_.release(target);

    FoldSample::Fit fit =
        norm ? fit_norm(sample, *norm, model_.read_vector(source, "weight")) : sample.fit();
    if (fit.is_noise) std::ranges::fill(fit.scales, 1.0F);
    const double residual = sample.residual(fit.scales);
    ++num_compared_;
    residuals_ += residual;
    rounding_residuals_ += sample.rounding_residual();
    if (residual > kUnrelated) {
      leave_unfitted(source);
    } else if (!fit.is_noise) {
      by_module_[source.name] = std::move(fit.scales);
    }
    return nullptr;
  }

  void leave_unfitted(const Module& source) {
    by_module_[source.name] = {};
    ++num_unfitted_;
  }

  ChannelScales result(Verdict verdict, std::string summary) {
    if (verdict == Verdict::kOtherModel) by_module_.clear();
    return {verdict, std::move(summary), model_.fingerprint(), std::move(by_module_)};
  }

  Original original_;
  const ModuleTable& model_;
  std::map<std::string, std::vector<float>> by_module_;
  std::size_t num_unfitted_ = 0;
  std::size_t num_compared_ = 0;
  double residuals_ = 0;  // both are summed over the folds compared
  double rounding_residuals_ = 0;
};

}  // namespace

std::vector<OriginalPart> original_parts(const ModuleTable& model) {
  std::vector<OriginalPart> parts;
  for (const Fold& fold : model.folds()) {
    if (fold.source->kind == Module::Kind::kNorm)
      parts.push_back({fold.source->name, fold.source->rows});
    const Module& target = *fold.targets.front();
    if (target.is_conv1d()) {
      parts.push_back({target.name, target.cols});  // its outputs are spread over all of it
    } else {
      parts.push_back({target.name, rows_to_fit(target), target.is_transposed});
    }
  }
  return parts;
}

ChannelScales fit_channel_scales(const std::filesystem::path& original, const ModuleTable& model) {
  return Fitter(original, model).fit();
}

}  // namespace graft
