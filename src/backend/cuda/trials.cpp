#include "backend/cuda/trials.h"

#include <fmt/format.h>

#include <array>
#include <numeric>
#include <random>
#include <variant>

#include "backend/cuda/kernels/fragments.h"

namespace graft::cuda {
namespace {

enum class TrialForm : std::uint8_t { kInt4, kInt8, kCodebook, kFp8, kDense };

using TrialType = std::variant<TrialForm, const BlockScheme*>;

// The inputs of one trial, which are the same in every run of it.
class TrialInputs {
 public:
  TrialInputs(Backend& backend, bool is_exact)
      : backend_(backend), scope_(backend.arena()), is_exact_(is_exact) {}

  // Values in [-2, 2], which are integers if the trial is exact.
  std::vector<float> values(std::size_t count) {
    std::vector<float> all(count);
    for (float& value : all) {
      value = is_exact_ ? static_cast<float>(random_() % 5) - 2
                        : static_cast<float>(random_() % 65536) / 16384 - 2;
    }
    return all;
  }

  Tensor tensor(int rows, int cols) {
    const Tensor x = backend_.allocate(rows, cols);
    backend_.write(values(product(rows, cols)), x);
    return x;
  }

  const Vector* vector(std::size_t size) { return keep(backend_.make_vector(values(size))); }

  const Weight* weight(TrialType type, int rows, int cols, WeightUse use = WeightUse::kLayer) {
    const auto make = [&](auto form) { return canonical(form, rows, cols); };
    return keep(backend_.make_weight(std::visit(make, type), use));
  }

  template <class T>
  T* keep(std::unique_ptr<T> resource) {
    return static_cast<T*>(resources_.emplace_back(std::move(resource)).get());
  }

 private:
  CanonicalWeight canonical(TrialForm form, int rows, int cols) {
    if (form == TrialForm::kDense) return dense_weight(rows, cols, values(product(rows, cols)));
    const int bits = form == TrialForm::kInt8 || form == TrialForm::kFp8 ? 8 : 4;
    const std::size_t row_bytes = product(cols, bits) / 8;
    const auto bytes = std::make_shared<std::vector<std::uint8_t>>(rows * row_bytes);
    for (std::uint8_t& byte : *bytes) {
      byte = static_cast<std::uint8_t>(random_());
      if (form == TrialForm::kFp8) byte = (byte & 0x87) | 0x50;  // from 8 to 15, of either sign
    }
    const Codes codes{bits, reinterpret_cast<const std::byte*>(bytes->data()), row_bytes, 4, bytes};
    GroupScales scales{128, {}, std::vector<float>(product(rows, ceil_div(cols, 128)))};
    for (float& scale : scales.values) scale = static_cast<float>(1 + random_() % 2) / 16;
    if (form == TrialForm::kFp8) return {rows, cols, Fp8Form{codes, scales}};
    if (form == TrialForm::kCodebook) {
      return {rows, cols,
              CodebookForm{codes, scales, {0, 3, -1, 8, 2, -6, 4, 7, -2, 5, -8, 1, -4, 6, -3, -5}}};
    }
    std::vector<std::uint8_t> zeros(scales.values.size());
    for (std::uint8_t& zero : zeros) zero = static_cast<std::uint8_t>(random_() % (1U << bits));
    return {rows, cols, AffineIntForm{codes, scales, zeros}};
  }

  // Any bytes are valid codes and multipliers.
  CanonicalWeight canonical(const BlockScheme* scheme, int rows, int cols) {
    const int row_bytes = cols / scheme->block_cols * scheme->block_bytes;
    std::vector<std::byte> bytes(product(rows, row_bytes));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
    for (std::size_t block = 0; block < bytes.size(); block += scheme->block_bytes) {
      std::byte* factors = &bytes[block + scheme->scale_offset];
      if (scheme->type == BlockType::kMxfp4) {
        *factors = static_cast<std::byte>(127 + random_() % 2);
        continue;
      }
      // With this high byte, FP16 and BF16 values are from 0.5 to 2, and outweigh the adapter.
      factors[1] = std::byte{0x3F};
      if (scheme->has_minimums) factors[3] = std::byte{0x3F};
    }
    const auto file = FileBytes::adopt("memory", std::move(bytes));
    return block_weight({.name = "trial",
                         .dtype = DType::kU8,
                         .shape = {rows, row_bytes},
                         .bytes = file->bytes(),
                         .file = file,
                         .blocks = scheme});
  }

  Backend& backend_;
  Arena::Scope scope_;
  bool is_exact_;
  std::mt19937 random_;
  std::vector<std::unique_ptr<Resource>> resources_;
};

// The first rows have an adapter, and the others do not.
std::vector<float> multiply(Backend& backend, TrialType form, int cols, bool is_exact,
                            bool in_pieces) {
  constexpr int kRows = 11;
  constexpr int kAdapted = 4;
  constexpr int kOutputs = 24;
  constexpr int kRank = 8;
  TrialInputs inputs(backend, is_exact);
  const Tensor x = inputs.tensor(kRows, cols);
  const Tensor out = backend.allocate(kRows, kOutputs);
  const Weight* weight = inputs.weight(form, kOutputs, cols);
  const LinearSegment adapted{
      0, kAdapted, inputs.weight(TrialForm::kDense, kRank, cols, WeightUse::kAdapterA),
      inputs.weight(TrialForm::kDense, kOutputs, kRank, WeightUse::kAdapterB), 0.5F};
  if (in_pieces) {
    backend.linear(x, std::vector<LinearOp>{{weight, out.slice(0, kAdapted), {adapted}}});
    backend.linear(x, std::vector<LinearOp>{
                          {weight, out.slice(kAdapted, kRows), {{0, kRows - kAdapted}}, kAdapted}});
  } else {
    backend.linear(x, std::vector<LinearOp>{{weight, out, {adapted, {kAdapted, kRows}}}});
  }
  return backend.read(out);
}

// The last tokens of a sequence attend, through a window, to the keys of `length` tokens.
std::vector<float> attend(Backend& backend, int head_dim, int length, bool in_pieces) {
  constexpr int kQueries = 3;
  constexpr int kWindow = 40;
  TrialInputs inputs(backend, false);
  const int num_keys = std::min(length, kWindow + kQueries);
  const int first_block = (length - num_keys) / kBlockSize;
  std::vector<BlockId> blocks(ceil_div(length, kBlockSize));
  std::iota(blocks.rbegin(), blocks.rend() - first_block, 0);
  KvStore& store = *inputs.keep(
      backend.make_kv_store({1, head_dim}, static_cast<int>(blocks.size()) - first_block));

  const Tensor none{nullptr, 0, 2 * head_dim};
  const std::array keys = {SequenceSpan{0, num_keys, length - num_keys, blocks}};
  const Tensor k = inputs.tensor(num_keys, head_dim);
  backend.attention({none, k, inputs.tensor(num_keys, head_dim), none, keys}, store);

  const Tensor q = inputs.tensor(kQueries, 2 * head_dim);
  const Tensor out = backend.allocate(q.rows, q.cols);
  const int count = in_pieces ? 1 : kQueries;
  for (int row = 0; row < kQueries; row += count) {
    const std::array queries = {SequenceSpan{0, count, length - kQueries + row, blocks}};
    backend.attention({q.slice(row, row + count),
                       {},
                       {},
                       out.slice(row, row + count),
                       queries,
                       2.0F / static_cast<float>(head_dim),
                       {.window = kWindow}},
                      store);
  }
  return backend.read(out);
}

// Half a decoder layer with experts and a recurrent state, and the choice of a token after it.
std::vector<float> decode(Backend& backend, bool in_pieces) {
  constexpr int kRows = 4;
  constexpr int kWidth = 32;
  constexpr int kExperts = 3;
  constexpr DeltaShape kDelta{1, 1, kWidth, kWidth};
  TrialInputs inputs(backend, false);
  const auto projection = [&] {
    return Projection{inputs.weight(TrialForm::kInt4, kWidth, kWidth)};
  };
  std::vector<Expert> experts(kExperts);
  for (Expert& expert : experts) expert = {projection(), projection(), projection()};
  const ExpertBank* bank = inputs.keep(backend.make_expert_bank(experts));
  StateStore& states = *inputs.keep(backend.make_state_store(kDelta.state_size(), 1));
  const Vector* gain = inputs.vector(kWidth);
  const Vector* rate = inputs.vector(1);
  const Tensor hidden = inputs.tensor(kRows, kWidth);
  const Tensor qkv = inputs.tensor(kRows, kDelta.qkv_size());
  const Tensor gates = inputs.tensor(kRows, 1);
  const Tensor router = inputs.tensor(kRows, kExperts);
  const Tensor out = backend.allocate(kRows, kWidth);

  const int count = in_pieces ? 1 : kRows;
  for (int row = 0; row < kRows; row += count) {
    const auto rows = [&](Tensor all) { return all.slice(row, row + count); };
    const Tensor mixed = backend.allocate(count, kWidth);
    const std::array spans = {StateSpan{0, count, row == 0 ? std::nullopt : std::optional(0)}};
    backend.delta_rule({kDelta, rows(qkv), rows(gates), rows(gates), rate, rate, mixed, spans},
                       states);
    backend.add_to(rows(hidden), mixed);
    backend.rms_norm(rows(hidden), *gain, 1e-5F, mixed);
    const std::array segments = {ExpertSegment{0, count, bank}};
    backend.experts({mixed, rows(router), rows(out), {.num_picks = 2}, {}, segments});
  }
  const SamplingParams greedy{.temperature = 0};
  const std::vector<SampleOp> ops(kRows, {.num_top_logprobs = 1, .params = &greedy});
  const auto tokens = backend.sample(hidden, ops);
  std::vector<float> results = backend.read(out);
  for (const Sampled& sampled : tokens()) {
    results.insert(results.end(),
                   {static_cast<float>(sampled.token.token_id), sampled.token.logprob});
  }
  return results;
}

}  // namespace

std::vector<Trial> self_test_trials() {
  std::vector<Trial> trials;
  const auto add_matmul = [&](TrialType form, std::string_view name, int cols, bool is_exact) {
    Trial& trial =
        trials.emplace_back(Trial{fmt::format("the {} matmul", name),
                                  [=](Backend& backend, bool in_pieces) {
                                    return multiply(backend, form, cols, is_exact, in_pieces);
                                  },
                                  is_exact});
    for (int tokens = kMinTileTokens; tokens <= kMaxTileTokens; tokens *= 2) {
      trial.variants.push_back({.tile_tokens = tokens, .split_k = tokens == kMinTileTokens});
    }
  };
  add_matmul(TrialForm::kInt4, "4-bit", 256, true);
  add_matmul(TrialForm::kInt8, "8-bit", 256, true);
  add_matmul(TrialForm::kCodebook, "codebook", 256, true);
  add_matmul(TrialForm::kFp8, "FP8", 256, true);
  add_matmul(TrialForm::kDense, "dense", 256, true);
  add_matmul(TrialForm::kInt4, "rounded 4-bit", 1024, false);
  for (const BlockScheme& scheme : block_schemes()) add_matmul(&scheme, scheme.name, 256, false);

  // In the first case, the sliding window straddles two spans of keys.
  for (const auto& [head_dim, length] :
       {std::pair(128, 530), {32, 20}, {64, 20}, {96, 20}, {256, 20}, {512, 20}}) {
    trials.push_back({fmt::format("attention with heads of {}", head_dim),
                      [size = head_dim, tokens = length](Backend& backend, bool in_pieces) {
                        return attend(backend, size, tokens, in_pieces);
                      },
                      false,
                      {{.split_kv = false}}});
  }
  trials.push_back({"a decoder layer", decode, false, {{.fuses = false}, {.overlaps = false}}});
  return trials;
}

}  // namespace graft::cuda
