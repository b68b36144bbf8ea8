#include "quant/weight_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "quant/format.h"
#include "quant/kv_scales.h"
#include "quant/module_view.h"
#include "quant/quantization_flag.h"

namespace graft {
namespace {

// Tensors that read() leaves alone: layers take the first two, and read_kv_scales() the rest.
constexpr std::array<std::string_view, 7> kReadElsewhere = {
    "bias", "e_score_correction_bias", "q_scale", "k_scale", "v_scale", "k_bias", "v_bias"};
constexpr std::array<std::string_view, 7> kActivationTensors = {
    "input_scale",      "input_zero_point", "input_global_scale", "input_scale_ub",
    "activation_scale", "output_scale",     "output_zero_point"};
constexpr std::string_view kActivationsAreExact =
    "activations are not quantized with stored scales";

bool has_plain_weight(const ModuleTensors& module) {
  const StoredTensor* weight = module.find("weight");
  return weight != nullptr && is_plain_float(weight->dtype);
}

bool is_quantized_by(const Format& format, const ModuleTensors& module) {
  const auto is_there = [&](std::string_view name) { return module.find(name) != nullptr; };
  const StoredTensor* weight = module.find("weight");
  return std::ranges::any_of(format.companions, is_there) ||
         (weight != nullptr && size_of(weight->dtype) == 1);
}

CanonicalWeight read_dense(ModuleTensors& module) {
  const StoredTensor& weight = module.take("weight", {DType::kBF16, DType::kF16, DType::kF32},
                                           {module.rows(), module.cols()});
  module.expect_format(std::string(name_of(weight.dtype)));
  return dense_weight(weight);
}

// Scales that are each finite can still overflow when multiplied by a code or the tensor scale.
void require_finite_products(const ModuleTensors& module, const Form& form) {
  const auto check = [&](const GroupScales& scales, float largest_code, float tensor_scale) {
    int overflows = 0;
    for (const float scale : scales.values) {
      overflows |= std::isfinite(largest_code * (scale * tensor_scale)) ? 0 : 1;
    }
    if (overflows == 0) return;
    module.fail(
        "has scales so large that its weights overflow float32. The file is corrupt; download it "
        "again.",
        Fault::kNotFinite);
  };
  if (const auto* ints = std::get_if<AffineIntForm>(&form)) check(ints->scales, 255, 1);
  if (const auto* fp8 = std::get_if<Fp8Form>(&form)) check(fp8->scales, 448, 1);
  if (const auto* codebook = std::get_if<CodebookForm>(&form)) {
    const auto [low, high] = std::ranges::minmax(codebook->table);
    check(codebook->scales, std::max(-low, high), codebook->tensor_scale);
  }
}

}  // namespace

class WeightReader::Impl {
 public:
  Impl(std::optional<Format> format, const std::string& flag, Ledger& ledger)
      : format_(std::move(format)),
        rounding_(resolve_quantization_flag(flag, format_)),
        ledger_(ledger) {
    if (format_) skip_kv_scales(ledger);
    // llm-compressor leaves an empty tensor beside the experts that it fuses.
    for (const StoredTensor* tensor : ledger.with_prefix("")) {
      if (tensor->bytes.empty()) ledger.skip(tensor->name, "it is empty");
    }
  }

  [[nodiscard]] bool is_quantized() const {
    // A config may quantize nothing but the KV cache.
    const auto is_packed = [](const StoredTensor* each) { return !is_plain_float(each->dtype); };
    return rounding_ != nullptr ||
           (format_ && std::ranges::any_of(ledger_.with_prefix(""), is_packed));
  }

  [[nodiscard]] Format::Rescaling rescaling() const {
    return format_ ? format_->rescaling : Format::Rescaling::kNever;
  }

  [[nodiscard]] ReadWeight read(const ModuleSpec& spec) const {
    const std::optional<ModuleView> view = find_module_view(spec, ledger_, fusing());
    ReadWeight stored = view ? read_view(*view, spec.rows) : read_from(ledger_, spec);
    if (rounding_ == nullptr || spec.role != ModuleSpec::Role::kLinear || spec.stays_dense ||
        !stored.weight.is_dense()) {
      return stored;
    }
    const StoredTensor& dense = std::get<DenseForm>(stored.weight.form).tensor;
    Form rounded = dense.has_values ? rounding_->round(stored.weight) : stored.weight.form;
    dense.release();
    return {{spec.rows, spec.cols, std::move(rounded)}, std::string(rounding_->format)};
  }

  [[nodiscard]] std::vector<float> read_expert_bias(const ModuleSpec& spec) const {
    const ModuleView view = find_module_view(spec, ledger_, fusing()).value_or(ModuleView{spec});
    const auto piece = std::ranges::find(view.pieces, "bias", &ModuleView::Piece::suffix);
    const bool is_piece = piece != view.pieces.end();
    const StoredTensor& whole =
        ledger_.take(is_piece ? piece->whole->name : view.spec.name + ".bias");
    const StoredTensor& own = is_piece ? piece->view : whole;
    own.require_shape({view.spec.rows});
    own.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
    const std::vector<float> all = own.to_floats();
    std::vector<float> bias(spec.rows);
    for (int row = 0; row < spec.rows; ++row) bias[row] = all[view.first_row + row * view.row_step];
    return bias;
  }

  void release(const ModuleSpec& spec) const {
    if (const std::optional<ModuleView> view = find_module_view(spec, ledger_, fusing())) {
      // A stack's pieces hold every expert, and the format has released this expert's slice.
      if (view->stack.count > 1) return;
      for (const ModuleView::Piece& piece : view->pieces) piece.view.release();
    } else {
      for (const StoredTensor* tensor : ledger_.with_prefix(spec.name + ".")) tensor->release();
    }
  }

  [[nodiscard]] std::optional<KvScales> read_kv_scales(const std::string& attention,
                                                       int num_kv_heads, bool is_cache_fp8) const {
    return take_kv_scales(ledger_, attention, num_kv_heads,
                          is_cache_fp8 && (!format_ || format_->has_fp8_kv_scales));
  }

 private:
  [[nodiscard]] Format::Fusing fusing() const {
    return format_ ? format_->fusing : Format::Fusing::kEachExpert;
  }

  ReadWeight read_from(Ledger& ledger, const ModuleSpec& spec, Stack stack = {}) const {
    ModuleTensors module(spec, ledger, stack);
    for (const std::string_view name : kReadElsewhere) module.pass_over(name);
    CanonicalWeight weight = format_ ? read_declared(module) : read_undeclared(module);
    if (const StoredTensor* extra = module.first_unused()) {
      extra->fail(fmt::format("is no part of a module that is {}, and ignoring it could change the "
                              "answers. Check that "
                              "the config belongs to these weights.",
                              module.format()),
                  Fault::kExtraTensor);
    }
    return {std::move(weight), module.format()};
  }

  [[nodiscard]] ReadWeight read_view(const ModuleView& view, int rows) const {
    Ledger pieces(ledger_.source(), view.tensors(), view.pieces.front().view.has_values);
    ReadWeight whole = read_from(pieces, view.spec, view.stack);
    for (const ModuleView::Piece& piece : view.pieces) {
      if (std::ranges::count(kActivationTensors, piece.suffix) > 0) {
        ledger_.skip(piece.whole->name, kActivationsAreExact);
      } else if (std::ranges::count(kReadElsewhere, piece.suffix) == 0) {
        ledger_.take(piece.whole->name);
      }
    }
    return {rows_of(std::move(whole.weight), view.first_row, rows, view.row_step),
            std::move(whole.format)};
  }

  CanonicalWeight read_declared(ModuleTensors& module) const {
    for (const std::string_view name : kActivationTensors) module.skip(name, kActivationsAreExact);
    if (!is_quantized_by(*format_, module)) return read_dense(module);
    Form form = format_->read(module);
    require_finite_products(module, form);
    return {module.rows(), module.cols(), std::move(form)};
  }

  static CanonicalWeight read_undeclared(ModuleTensors& module) {
    const StoredTensor* first = module.first_unused();
    if (first != nullptr && !has_plain_weight(module) && first->dtype != DType::kF64) {
      first->fail(
          fmt::format(
              "({}) is not a BF16, F16 or F32 'weight', but the config declares no quantization. "
              "Restore 'quantization_config' in config.json, or the quantizer's own config file.",
              name_of(first->dtype)),
          Fault::kConfigMismatch);
    }
    return read_dense(module);
  }

  std::optional<Format> format_;
  const Rounding* rounding_;
  Ledger& ledger_;
};

WeightReader::WeightReader(const SideConfigs& side_configs, const Config& config,
                           const std::string& quantization, Ledger& ledger)
    : config_(config),
      impl_(std::make_unique<Impl>(detect_format(side_configs, config), quantization, ledger)) {}

WeightReader::~WeightReader() = default;

bool WeightReader::is_quantized() const { return impl_->is_quantized(); }

bool WeightReader::may_be_rescaled() const {
  return impl_->rescaling() != Format::Rescaling::kNever;
}

bool WeightReader::is_awq() const { return impl_->rescaling() == Format::Rescaling::kAwq; }

ReadWeight WeightReader::read(const ModuleSpec& module) const { return impl_->read(module); }

std::vector<float> WeightReader::read_expert_bias(const ModuleSpec& module) const {
  return impl_->read_expert_bias(module);
}

void WeightReader::release(const ModuleSpec& module) const { impl_->release(module); }

std::optional<KvScales> WeightReader::read_kv_scales(const std::string& attention, int num_kv_heads,
                                                     bool is_cache_fp8) const {
  return impl_->read_kv_scales(attention, num_kv_heads, is_cache_fp8);
}

}  // namespace graft
