#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <string>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/reference/reference_backend.h"
#include "support/random_weights.h"

namespace graft::cpu::wide {
const KernelTable& kernels();
}
namespace graft::cpu::wide_amx {
const KernelTable& kernels();
}

namespace graft::test {

// A matrix in ordinary memory, which both backends can use as a tensor.
struct Matrix {
  Matrix(int num_rows, int num_cols)
      : rows(num_rows), cols(num_cols), values(product(num_rows, num_cols)) {}
  Matrix(int num_rows, int num_cols, Random& random)
      : rows(num_rows),
        cols(num_cols),
        values(random_floats(product(num_rows, num_cols), random)) {}

  Tensor tensor() { return {values.data(), rows, cols}; }
  float& at(int row, int col) { return tensor().row(row)[col]; }

  int rows;
  int cols;
  std::vector<float> values;
};

inline bool same_bits(Tensor a, Tensor b) {
  return a.rows == b.rows && a.cols == b.cols &&
         std::memcmp(a.data, b.data, product(a.rows, a.cols, sizeof(float))) == 0;
}

// Runs a test on each instruction set that this CPU has, and on the stand-in for AVX-512.
class KernelTest : public ::testing::TestWithParam<const cpu::KernelTable*> {
 public:
  static std::vector<const cpu::KernelTable*> all() {
    auto tables = cpu::supported_kernels();
#ifndef GRAFT_NO_STAND_IN
    tables.push_back(&cpu::wide::kernels());
#endif
    return tables;
  }

 protected:
  ThreadPool one_thread_{1};
  ThreadPool three_threads_{3};
  std::unique_ptr<Backend> reference_ = make_reference_backend(one_thread_);
  std::unique_ptr<Backend> tuned_ = make_cpu_backend(three_threads_, *GetParam(), true);
  std::unique_ptr<Backend> tuned_alone_ = make_cpu_backend(one_thread_, *GetParam(), true);
  std::unique_ptr<Backend> unrounded_ = make_cpu_backend(three_threads_, *GetParam(), false);
  Random random_{7};
};

#define GRAFT_ON_EVERY_INSTRUCTION_SET(Suite)                                       \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(test::KernelTest::all()), \
                           [](const auto& set) { return std::string(set.param->name); })

}  // namespace graft::test
