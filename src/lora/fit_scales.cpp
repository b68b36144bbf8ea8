#include "lora/fit_scales.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "checkpoint/module_names.h"
#include "checkpoint/safetensors.h"
#include "lora/fit_fold.h"

namespace graft {
namespace {

using Verdict = ChannelScales::Verdict;

// Enough to know a scale to 1 or 2% from 4-bit weights.
constexpr int kFitRows = 128;
// Below this F16 loses precision, and a ratio of two norm weights says little.
constexpr float kSmallestNormWeight = 0x1p-14F;
// Two roundings of one number to BF16 or F16 differ by less than this share.
constexpr float kRounding = 0x1p-7F;

int rows_to_fit(const Module& module) { return std::min(kFitRows, module.rows); }

// The model that the checkpoint was made from, whole or in part. Its readers give nothing where it
// has no module of the served one's name and shape.
class Original {
 public:
  explicit Original(const std::filesystem::path& folder)
      : config_(Config::read(folder / "config.json")),
        ledger_(folder.string(), map_model_tensors(folder)),
        reader_(folder, config_, "", ledger_) {
    for (const StoredTensor* tensor : ledger_.with_prefix("")) {
      const std::string module = tensor->name.substr(0, tensor->name.rfind('.'));
      names_[common_name(module)] = module;
    }
  }

  [[nodiscard]] std::optional<std::vector<float>> read_norm(const Module& module) const {
    const StoredTensor* weight = ledger_.find(name_of(module) + ".weight");
    if (weight == nullptr || weight->shape != Shape{module.rows}) return std::nullopt;
    return weight->to_floats();
  }

  // At most kFitRows rows.
  [[nodiscard]] std::optional<CanonicalWeight> read_rows(const Module& module) const {
    const std::string name = name_of(module);
    if (name.empty()) return std::nullopt;
    const StoredTensor* weight = ledger_.find(name + ".weight");
    // bitsandbytes can pack its codes into one column of floats.
    if (weight == nullptr || !is_plain_float(weight->dtype) || weight->shape.size() != 2 ||
        weight->shape[1] == 1) {
      return leading_rows(
          reader_.read({name, ModuleSpec::Role::kLinear, module.rows, module.cols}).weight,
          rows_to_fit(module));
    }
    if (weight->shape[1] != module.cols || weight->shape[0] < rows_to_fit(module) ||
        weight->shape[0] > module.rows)
      return std::nullopt;
    StoredTensor part = *weight;
    part.shape[0] = rows_to_fit(module);
    part.bytes = part.bytes.first(product(part.shape[0], module.cols, size_of(part.dtype)));
    return dense_weight(part);
  }

 private:
  [[nodiscard]] std::string name_of(const Module& module) const {
    const auto found = names_.find(common_name(module.name));
    return found == names_.end() ? "" : found->second;
  }

  static CanonicalWeight leading_rows(const CanonicalWeight& weight, int rows) {
    std::vector<float> values(product(rows, weight.cols));
    for (int row = 0; row < rows; ++row)
      dequantize_row(weight, row, std::span(values).subspan(product(row, weight.cols)));
    return dense_weight(rows, weight.cols, values);
  }

  Config config_;
  Ledger ledger_;
  WeightReader reader_;
  std::map<std::string, std::string, std::less<>> names_;  // by the name without wrappers
};

// A norm gives its scales exactly, as the ratio of its two weights.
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
  // Training changes norms too, but without the matching change in the next module.
  const std::vector<float> ones(served.size(), 1.0F);
  fit.is_noise = are_equal || sample.residual(fit.scales) >= sample.residual(ones);
  return fit;
}

class Fitter {
 public:
  Fitter(const std::filesystem::path& folder, const ModuleTable& model)
      : original_(folder), model_(model) {}

  ChannelScales fit() {
    for (const Fold& fold : model_.folds()) {
      if (const Module* missing = add(fold)) {
        return result(
            Verdict::kOtherModel,
            fmt::format("The original is another model: it has no '{}' of this checkpoint's shape.",
                        missing->name));
      }
    }
    const std::size_t count = std::max<std::size_t>(1, model_.folds().size());
    const double residual = residuals_ / static_cast<double>(count);
    const double rounding = rounding_residuals_ / static_cast<double>(count);
    // GPTQ and clipping add to the error of rounding, and unrelated weights leave a residual of 1.
    if (residual > std::clamp(3 * rounding, 0.25, 0.8)) {
      return result(Verdict::kOtherModel,
                    fmt::format("The original is another model: its weights differ from this "
                                "checkpoint's by {:.0f}% in any scales, "
                                "where rounding explains {:.0f}%.",
                                100 * residual, 100 * rounding));
    }
    return result(by_module_.empty() ? Verdict::kUnchanged : Verdict::kRescaled,
                  fmt::format("The checkpoint has rescaled channels in {} of {} places, and "
                              "otherwise differs from the original by {:.1f}%.",
                              by_module_.size(), model_.folds().size(), 100 * residual));
  }

 private:
  // Returns the module that the original lacks, if any.
  const Module* add(const Fold& fold) {
    const Module& source = *fold.source;
    const Module& target = *fold.targets.front();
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
    residuals_ += sample.residual(fit.scales);
    rounding_residuals_ += sample.rounding_residual();
    if (!fit.is_noise) by_module_[source.name] = std::move(fit.scales);
    return nullptr;
  }

  ChannelScales result(Verdict verdict, std::string summary) {
    if (verdict != Verdict::kRescaled) by_module_.clear();
    return {verdict, std::move(summary), model_.fingerprint(), std::move(by_module_)};
  }

  Original original_;
  const ModuleTable& model_;
  std::map<std::string, std::vector<float>> by_module_;
  double residuals_ = 0;  // summed over the folds, as is the next
  double rounding_residuals_ = 0;
};

}  // namespace

std::vector<OriginalPart> original_parts(const ModuleTable& model) {
  std::vector<OriginalPart> parts;
  for (const Fold& fold : model.folds()) {
    if (fold.source->kind == Module::Kind::kNorm)
      parts.push_back({fold.source->name, fold.source->rows});
    parts.push_back({fold.targets.front()->name, rows_to_fit(*fold.targets.front())});
  }
  return parts;
}

ChannelScales fit_channel_scales(const std::filesystem::path& original, const ModuleTable& model) {
  return Fitter(original, model).fit();
}

}  // namespace graft
