// Kernels from a compiler that is known to work on real GPUs. See witnesses/compile_triton.py.
#include <cuda_fp16.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "counters.h"
#include "tests/gpu.h"

namespace graft::sim {
namespace {

constexpr int kSize = 128;
// Triton appends two pointers to scratch memory, which these kernels do not use.
constexpr CUdeviceptr kNoScratch = 0;

struct Halves {
  Halves(int count, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<__half> halves;
    for (int i = 0; i < count; ++i) {
      halves.push_back(__float2half(std::normal_distribution<float>()(random)));
      values.push_back(__half2float(halves.back()));
    }
    address = upload(halves);
  }

  std::vector<double> values;
  CUdeviceptr address;
};

struct Witness {
  Witness(const std::string& file, const std::string& name) {
    const std::string ptx = read_file(GRAFT_WITNESSES "/" + file + ".ptx");
    kernel = load_kernel(ptx, name);
    shared_bytes = std::stoi(ptx.substr(ptx.find(':') + 1));
    check(
        cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
  }

  CUfunction kernel;
  unsigned shared_bytes;
};

double relative_error(CUdeviceptr out, const std::vector<double>& expected) {
  const std::vector<float> found = download<float>(out, expected.size());
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(found[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

constexpr int kDepth = 256;

std::vector<double> product(const Halves& a, bool a_by_rows, const Halves& b, bool b_by_rows) {
  std::vector<double> expected(kSize * kSize);
  for (int row = 0; row < kSize; ++row) {
    for (int column = 0; column < kSize; ++column) {
      for (int k = 0; k < kDepth; ++k) {
        expected[row * kSize + column] +=
            a.values[a_by_rows ? row * kDepth + k : k * kSize + row] *
            b.values[b_by_rows ? k * kSize + column : column * kDepth + k];
      }
    }
  }
  return expected;
}

double matmul_error(const std::string& file) {
  const bool a_by_rows = file.starts_with("rows");
  const Halves a(kSize * kDepth, 1);
  const Halves b(kSize * kDepth, 2);
  const auto expected = product(a, a_by_rows, b, file.find("by_rows") != std::string::npos);
  const Witness witness(file, "matmul");
  const CUdeviceptr out = allocate(expected.size() * sizeof(float));
  check(run(witness.kernel, {2, 128, witness.shared_bytes, a_by_rows ? 4U : 1U}, a.address,
            b.address, out, kDepth, kNoScratch, kNoScratch));
  return relative_error(out, expected);
}

TEST(Triton, MatmulsAreRight) {
  for (const char* file : {"rows_by_columns_sm80", "rows_by_rows_sm80", "rows_by_columns_sm90",
                           "rows_by_rows_sm90", "columns_by_rows_sm90"}) {
    for (const char* exact : {"0", "1"}) {
      const Gpu gpu({{"GRAFT_SIM_FOREIGN", "1"}, {"GRAFT_SIM_EXACT", exact}});
      // The products are exact, and there are 16 truncations or 256 roundings to float32.
      EXPECT_LT(matmul_error(file), 16 * 0x1p-23) << file;
    }
  }
}

// Triton passes each map with its sizes and strides.
TEST(Triton, AMatmulThroughTensorMapsIsRight) {
  const Gpu gpu({std::pair{"GRAFT_SIM_FOREIGN", "1"}});
  const auto map_of = [](const Halves& matrix) {
    const cuuint64_t sizes[] = {kDepth, kSize};
    const cuuint64_t row_bytes = kDepth * sizeof(__half);
    const cuuint32_t box[] = {64, 64};
    const cuuint32_t steps[] = {1, 1};
    CUtensorMap map{};
    check(cuTensorMapEncodeTiled(
        &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, reinterpret_cast<void*>(matrix.address), sizes,
        &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    return map;
  };
  const Halves a(kSize * kDepth, 1);
  const Halves b(kSize * kDepth, 2);
  const Witness witness("mapped_sm90", "mapped_matmul");
  const CUdeviceptr out = allocate(sizeof(float) * kSize * kSize);
  constexpr int64_t kRowStride = kDepth;
  constexpr int64_t kColStride = 1;
  check(run(witness.kernel, {2, 128, witness.shared_bytes, 2}, map_of(a), kSize, kDepth, kRowStride,
            kColStride, map_of(b), kSize, kDepth, kRowStride, kColStride, out, kDepth, kNoScratch,
            kNoScratch));
  EXPECT_LT(relative_error(out, product(a, true, b, false)), 16 * 0x1p-23);
}

TEST(Triton, AttentionIsRight) {
  constexpr int kHeadSize = 32;
  for (const char* file : {"attention_sm80", "attention_sm90"}) {
    const Gpu gpu({std::pair{"GRAFT_SIM_FOREIGN", "1"}});
    const Halves queries(kSize * kHeadSize, 1);
    const Halves keys(kSize * kHeadSize, 2);
    const Halves values(kSize * kHeadSize, 3);
    std::vector<double> expected;
    for (int row = 0; row < kSize; ++row) {
      double total = 0;
      std::vector<double> sums(kHeadSize);
      for (int key = 0; key <= row; ++key) {
        const double* query = &queries.values[row * kHeadSize];
        const double weight = std::exp2(
            std::inner_product(query, query + kHeadSize, &keys.values[key * kHeadSize], 0.0) / 8);
        total += weight;
        for (int i = 0; i < kHeadSize; ++i) sums[i] += weight * values.values[key * kHeadSize + i];
      }
      for (const double sum : sums) expected.push_back(sum / total);
    }
    const Witness witness(file, "attention");
    const CUdeviceptr out = allocate(expected.size() * sizeof(float));
    check(run(witness.kernel, {2, 128, witness.shared_bytes}, queries.address, keys.address,
              values.address, out, kSize, kNoScratch, kNoScratch));
    // The weights are rounded to float16.
    EXPECT_LT(relative_error(out, expected), 0x1p-11) << file;
  }
}

TEST(Triton, WrongSumsCanBeInjectedIntoEitherInstruction) {
  for (const std::string instruction : {"mma", "wgmma"}) {
    const Gpu gpu({{"GRAFT_SIM_FOREIGN", "1"}, {"GRAFT_SIM_WRONG_SUMS", instruction}});
    EXPECT_EQ(matmul_error("rows_by_rows_sm80") > 0.01, instruction == "mma");
    EXPECT_EQ(matmul_error("rows_by_rows_sm90") > 0.01, instruction == "wgmma");
  }
}

TEST(Profile, FindsTheMainLoopOfAMatmul) {
  for (const char* file : {"rows_by_columns_sm80", "rows_by_columns_sm90"}) {
    const Gpu gpu({std::pair{"GRAFT_SIM_FOREIGN", "1"}});
    graft_sim_reset_counters(1);
    matmul_error(file);
    const auto profile = nlohmann::json::parse(graft_sim_report())["kernels"]["matmul"];
    const auto& loop = profile["main_loop"];
    EXPECT_EQ(loop["mma"], kSize * kSize * 256 / (16 * 8 * 16));
    EXPECT_LT(loop["instructions"], profile["instructions"]);
    // Triton swizzles its tiles, and loads whole sectors.
    EXPECT_EQ(loop["bank_conflicts"], 0);
    EXPECT_EQ(loop["load_sectors"].get<int>() * 32, loop["load_bytes"]);
  }
}

}  // namespace
}  // namespace graft::sim
