// Prints a digest of what single instructions and whole matmuls give on fixed inputs. A card and
// the simulator that plays it must print the same.

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cmath>

#include "backend/cuda/cuda_backend.h"
#include "base/digest.h"
#include "base/file_bytes.h"
#include "probes.h"
#include "support/random_weights.h"

namespace graft {
namespace {

enum class Values : std::uint8_t { kOrdinary, kWideRange, kSpecial };

// The first six words of a thread are pairs of FP16 values, and the rest are floats.
std::vector<std::uint32_t> probe_inputs(int num_threads, Values kind) {
  constexpr std::array kSpecial = {0.0F,     -0.0F,    1.0F,   65504.0F, 65520.0F,  0x1p-24F,
                                   0x1p-25F, 0x1p-14F, 1e-40F, INFINITY, -INFINITY, NAN};
  test::Random random(3);
  const auto draw = [&] {
    const float value = test::random_floats(1, random).front();
    if (kind == Values::kOrdinary) return value;
    if (kind == Values::kSpecial && random() % 64 == 0) return kSpecial[random() % kSpecial.size()];
    return std::ldexp(value, static_cast<int>(random() % 38) - 24);
  };
  std::vector<std::uint32_t> words(product(num_threads, cuda::kProbeInputs));
  for (std::size_t i = 0; i < words.size(); ++i) {
    const float first = draw();
    words[i] = i % cuda::kProbeInputs < 6 ? float_to_f16(first) | float_to_f16(draw()) << 16
                                          : std::bit_cast<std::uint32_t>(first);
  }
  return words;
}

template <class T>
std::string digest_of(const std::vector<T>& values) {
  return fmt::format("{:016x}", Digest().with_bytes(std::as_bytes(std::span(values))).low);
}

void print_instructions(const char* probes_fatbin) {
  constexpr int kWarps = 64;
  const auto device = std::make_shared<cuda::Device>(0);
  device->load_kernels(FileBytes::map(probes_fatbin)->bytes().data());
  cuda::Stream stream(device, false);
  for (const char* name : {"mma_sums", "half_arithmetic", "conversions", "float_arithmetic",
                           "bit_operations", "matrix_loads"}) {
    for (const auto& [kind, label] : {std::pair(Values::kOrdinary, "ordinary"),
                                      {Values::kWideRange, "wide-ranging"},
                                      {Values::kSpecial, "special"}}) {
      const auto result = stream.result<std::uint32_t>(kWarps * 32 * cuda::kProbeOutputs);
      stream.launch(fmt::format("probe_{}", name), {{kWarps}, 32},
                    cuda::ProbeArgs{stream.put(probe_inputs(kWarps * 32, kind)), result.device});
      const auto words = result.get();
      fmt::print("{} on {} values: {}\n", name, label,
                 digest_of(std::vector(words.begin(), words.end())));
    }
  }
}

void print_matmuls(cuda::Path path) {
  constexpr int kTokens = 9;
  constexpr int kOutputs = 32;
  constexpr int kInputs = 1024;
  const auto device = std::make_shared<cuda::Device>(0);
  if (path == cuda::Path::kWgmma && device->gpu().architecture != 90) return;
  cuda::CudaBackend gpu(device, path);
  const auto print = [&](std::string_view name, const auto& make_weight) {
    test::Random random(5);
    const Arena::Scope scope(gpu.arena());
    const auto weight = gpu.make_weight(make_weight(random), WeightUse::kLayer);
    const Tensor x = gpu.allocate(kTokens, kInputs);
    const Tensor out = gpu.allocate(kTokens, kOutputs);
    gpu.write(test::random_floats(product(kTokens, kInputs), random), x);
    gpu.linear(x, std::vector<LinearOp>{{weight.get(), out, {{0, kTokens}}}});
    fmt::print("{} matmul by {}: {}\n", cuda::name_of(path), name, digest_of(gpu.read(out)));
  };
  for (const test::Form form : test::kAllForms) {
    print(test::name_of(form), [&](test::Random& random) {
      return test::random_weight(form, kOutputs, kInputs, {}, random);
    });
  }
  for (const BlockScheme& scheme : block_schemes()) {
    print(scheme.name, [&](test::Random& random) {
      return test::random_blocks(scheme, kOutputs, kInputs, random);
    });
  }
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  using graft::cuda::Path;
  if (argc != 2) {
    fmt::print(stderr, "usage: gpu_bits probes.fatbin\n");
    return 2;
  }
  graft::print_instructions(argv[1]);
  for (const Path path : {Path::kPlain, Path::kMma, Path::kWgmma}) graft::print_matmuls(path);
}
