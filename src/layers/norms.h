#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include "layers/step.h"
#include "modules/module_table.h"

// The width of x may be a multiple of a norm's size. Each slice of that size, such as a head, is
// then normalized separately.

namespace graft {

enum class NormKind : std::uint8_t {
  kRms,
  kRmsPlusOne,  // multiplies by 1 + weight
  kLayerNorm,
};

// What the norms of one model have in common.
struct NormConfig {
  float eps = 0.0F;
  NormKind kind = NormKind::kRms;
};

class RmsNorm {
 public:
  RmsNorm(const WeightScope& scope, int size, float eps, bool adds_one = false)
      : module_(&scope.table->add_norm(scope.name, size, {.adds_one = adds_one})), eps_(eps) {}
  RmsNorm(const WeightScope& scope, int size, const NormConfig& config)
      : RmsNorm(scope, size, config.eps, config.kind == NormKind::kRmsPlusOne) {}

  [[nodiscard]] const Module& module() const { return *module_; }

  Tensor operator()(const Rows& rows, Tensor x) const;

 private:
  const Module* module_;
  float eps_;
};

// An RMS norm with no weight.
class PlainRmsNorm {
 public:
  PlainRmsNorm(const Backend& backend, int size, float eps)
      : ones_(backend.make_vector(std::vector<float>(size, 1.0F))), size_(size), eps_(eps) {}

  Tensor operator()(const Rows& rows, Tensor x) const;
  void in_place(Backend& backend, Tensor x) const {
    backend.rms_norm(x.split_rows(size_), *ones_, eps_, x.split_rows(size_));
  }

 private:
  std::shared_ptr<const Vector> ones_;
  int size_;
  float eps_;
};

class LayerNorm {
 public:
  LayerNorm(const WeightScope& scope, int size, float eps, bool has_bias = true)
      : module_(&scope.table->add_norm(scope.name, size, {.has_bias = has_bias})), eps_(eps) {}
  LayerNorm(const Module& module, float eps) : module_(&module), eps_(eps) {}

  [[nodiscard]] const Module& module() const { return *module_; }

  Tensor operator()(const Rows& rows, Tensor x) const {
    return normalize(rows, x, {}, rows.allocate(x.cols));
  }
  // Replaces x with the norm of x + residual, and returns it.
  Tensor of_sum(const Rows& rows, Tensor x, Tensor residual) const {
    return normalize(rows, x, residual, x);
  }

 private:
  Tensor normalize(const Rows& rows, Tensor x, Tensor residual, Tensor out) const;

  const Module* module_;
  float eps_;
};

// The norm with a weight that a NormConfig describes.
class Norm {
 public:
  Norm(const WeightScope& scope, int size, const NormConfig& config);

  [[nodiscard]] const Module& module() const {
    return *std::visit([](const auto& norm) { return &norm.module(); }, norm_);
  }

  Tensor operator()(const Rows& rows, Tensor x) const {
    return std::visit([&](const auto& norm) { return norm(rows, x); }, norm_);
  }

 private:
  using Any = std::variant<RmsNorm, LayerNorm>;

  Any norm_;
};

}  // namespace graft
