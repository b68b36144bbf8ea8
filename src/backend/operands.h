#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/tensor.h"
#include "graft/request.h"

// What the ops of a Backend take and give.

namespace graft {

// Memory that one backend has laid out for itself, and that only it can use.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;

  [[nodiscard]] virtual std::size_t size_bytes() const = 0;
};

// A matrix to multiply by: `rows` outputs, `cols` inputs.
class Weight : public Resource {
 public:
  Weight(int rows, int cols) : rows_(rows), cols_(cols) {}

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int cols() const { return cols_; }

 private:
  int rows_;
  int cols_;
};

// A matrix to look rows up in.
class EmbeddingTable : public Resource {};

// A bias, a gain, a norm's weight or a list of frequencies.
class Vector : public Resource {};

// The paged keys and values of one attention layer.
class KvStore : public Resource {};

// What a weight is for, which decides how a backend may round it.
enum class WeightUse : std::uint8_t { kLayer, kHead, kAdapter };

// Rows [begin, end) of a linear layer compute gain * (W x + scale * B (A x)) + bias. A null
// pointer leaves its term out.
struct LinearSegment {
  int begin = 0;
  int end = 0;
  const Weight* lora_a = nullptr;
  const Weight* lora_b = nullptr;
  float scale = 0.0F;
  const Vector* gain = nullptr;
  const Vector* bias = nullptr;
};

struct LinearOp {
  const Weight* weight = nullptr;
  Tensor out;
  std::vector<LinearSegment> segments;  // in order, covering every row once
};

using BlockId = std::int32_t;

// Tokens in a cache block.
inline constexpr int kBlockSize = 16;

enum class KvType : std::uint8_t {
  kAuto,  // the backend's own precision
  kFp8E4M3,
  kFp8E5M2,
  kInt8,  // with a scale for each token and head
};

struct KvLayout {
  int num_kv_heads = 0;
  int head_dim = 0;
  KvType type = KvType::kAuto;
  // What the FP8 types divide by: no scale, one, or one for each head.
  std::vector<float> key_scales;
  std::vector<float> value_scales;
};

// Consecutive tokens of one sequence, as consecutive rows of a step.
struct SequenceSpan {
  int first_row = 0;
  int num_tokens = 0;
  int first_index = 0;  // of the first token, within its sequence
  // Token i lives in block_table[i / kBlockSize].
  std::span<const BlockId> block_table;
};

struct AttentionOp {
  Tensor q;  // [tokens, heads * head_dim]
  Tensor k;  // [tokens, kv_heads * head_dim], as is v
  Tensor v;
  Tensor out;  // as q
  std::span<const SequenceSpan> sequences;
  float scale = 1.0F;
  // Token i sees tokens i - window + 1 to i. Unset, it sees all up to i.
  std::optional<int> window;
};

// What to do with one row of logits.
struct SampleOp {
  // If set, nothing is drawn: this token is only scored.
  std::optional<TokenId> known_token;
  std::optional<int> num_top_logprobs;  // unset: no logprobs
  const SamplingParams* params = nullptr;
  std::span<const TokenId> prompt;
  std::span<const TokenId> output;
  std::span<const TokenId> banned;
  std::uint64_t seed = 0;
};

struct Sampled {
  enum class Status : std::uint8_t { kOk, kNotFinite, kNothingAllowed };

  Status status = Status::kOk;
  TokenLogprobs token;  // only its id, unless logprobs were asked for
};

}  // namespace graft
