#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "base/thread_pool.h"
#include "support/random_weights.h"

namespace graft::test {

// A tensor of any backend, in an allocation of its own, so that a stray access is caught.
class Operand {
 public:
  // Uninitialized.
  Operand(Backend& backend, int rows, int cols)
      : backend_(&backend), tensor_(backend.allocate_owned(rows, cols)) {}
  Operand(Backend& backend, int rows, int cols, std::span<const float> values)
      : Operand(backend, rows, cols) {
    backend.write(values, tensor());
  }

  [[nodiscard]] Tensor tensor() const { return tensor_->view(); }
  [[nodiscard]] std::vector<float> read() const { return backend_->read(tensor()); }

 private:
  Backend* backend_;
  std::unique_ptr<OwnedTensor> tensor_;
};

::testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b);
// Whether each value is within `tolerance` of the expected one, and NaN exactly where that is.
::testing::AssertionResult all_near(std::span<const float> actual, std::span<const float> expected,
                                    double tolerance);

// Runs a test on one cuda::Path, with a reference backend to compare against. Skips the test if the
// GPU lacks that path.
class CudaTest : public ::testing::TestWithParam<cuda::Path> {
 protected:
  void SetUp() override;

  cuda::Tuning& tuning() { return gpu_->stream().tuning; }

  ThreadPool one_thread_{1};
  std::unique_ptr<Backend> reference_;
  std::unique_ptr<cuda::CudaBackend> gpu_;
  Random random_{7};
};

std::string name_of_path(const ::testing::TestParamInfo<cuda::Path>& info);

#define GRAFT_ON_PATHS(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::Values(__VA_ARGS__), test::name_of_path)

}  // namespace graft::test
