#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "backend/activation.h"
#include "base/tensor.h"
#include "graft/request.h"

// The argument and result types of Backend's ops.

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

// A tensor that outlives the arena's scopes.
class OwnedTensor : public Resource {
 public:
  [[nodiscard]] virtual Tensor view() const = 0;
};

// A result that the backend may not have computed yet. Call it once, on the thread that runs the
// ops: it submits queued ops if necessary, waits, and throws if the device has failed.
template <class T>
using Pending = std::function<T()>;

// A backend keeps sampled tokens in numbered slots, so that the next step can be queued before the
// host knows them. Where an op says so, token_in_slot(i) stands for the token in slot i.
inline constexpr int kNumTokenSlots = 4096;
constexpr TokenId token_in_slot(int slot) { return ~slot; }

using BlockId = std::int32_t;

// The paged keys and values of one attention layer.
class KvStore : public Resource {
 public:
  // `from` and `to` must differ.
  virtual void copy_block(BlockId from, BlockId to) = 0;
};

// Numbered slots, each of which holds one sequence's state in one recurrent layer.
class StateStore : public Resource {};

// What a weight is for, which decides how a backend may quantize and shard it.
enum class WeightUse : std::uint8_t {
  kLayer,
  kHead,
  kAdapterA,
  kAdapterB,
  kDequantized,   // a layer's weight in float32, decoded from integer or codebook codes
  kPrefillLayer,  // a layer of a model that never decodes, whose speed is bound by arithmetic
};

// Time, row and column. For text all three are equal.
using Position = std::array<int, 3>;

// Which channels of each head RoPE rotates, given n angles per token.
struct Rotation {
  int head_dim = 0;
  // Angle i rotates channels 2i and 2i + 1, instead of i and i + n.
  bool pairs_neighbours = false;
  int first_channel = 0;
};

// Rows [begin, end) use `vector`.
struct VectorSegment {
  int begin = 0;
  int end = 0;
  const Vector* vector = nullptr;
};

// Rows [begin, end) use these parameters of a LayerNorm. The bias may be null.
struct NormSegment {
  int begin = 0;
  int end = 0;
  const Vector* weight = nullptr;
  const Vector* bias = nullptr;
};

// out = weight * (s - mean(s)) / sqrt(variance(s) + eps) + bias, for each row of s = x + residual.
struct LayerNormOp {
  Tensor x;                               // overwritten, if there is a residual
  Tensor residual;                        // with no rows for none
  Tensor out;                             // may be `x`
  std::span<const NormSegment> segments;  // in order, covering every row once
  float eps = 0.0F;
};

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
  int first_output = 0;  // the entry of `gain` and `bias` that belongs to the first row of W
};

// `out` has at least one row, unless x has none.
struct LinearOp {
  const Weight* weight = nullptr;
  Tensor out;
  std::vector<LinearSegment> segments;  // in order, covering every row of `out` once
  int first_row = 0;                    // the row of x that gives the first row of `out`
};

// One matrix of an expert, with the terms of a LinearSegment.
struct Projection {
  const Weight* weight = nullptr;
  LinearSegment terms;  // `begin` and `end` are ignored
};

// down(gating(gate(x), up(x))). With no weight in `up`, it is down(activation(gate(x))).
struct Expert {
  Projection gate;
  Projection up;
  Projection down;
};

// All the experts of one layer, for the base model or for one adapter. The bank does not own their
// weights and vectors, which must outlive its use.
class ExpertBank : public Resource {};

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Gating {
  Activation activation = Activation::kSilu;
  std::optional<float> limit;
  float up_offset = 0.0F;
};

// How a router's logits become the scores of the experts.
enum class RouterScore : std::uint8_t {
  kSoftmax,          // over all experts
  kSoftmaxOfPicked,  // so that the picked ones sum to 1
  kSigmoid,
  kSigmoidOfPicked,  // normalized so that the picked ones sum to 1
};

// A row picks the experts with the largest logits or, given a selection bias, the largest
// sigmoid(logit) + bias. Ties go to the lower expert id. A pick's weight is its score times
// `scale`. A row with a NaN logit gets NaN weights.
struct RouterSpec {
  int num_picks = 0;
  RouterScore score = RouterScore::kSoftmaxOfPicked;
  // Group-limited routing: consecutive experts form `num_groups` equal groups. A row picks only
  // from the `num_open_groups` groups whose two best experts have the largest sum of sigmoid(logit)
  // + bias.
  int num_groups = 1;
  int num_open_groups = 1;
  float scale = 1.0F;
  bool weighs_inputs = false;  // the weight multiplies an expert's input, not its output
};

// Rows [begin, end) use these experts. The vectors have a value for each expert, and may be null.
struct ExpertSegment {
  int begin = 0;
  int end = 0;
  const ExpertBank* bank = nullptr;
  const Vector* expert_scales = nullptr;  // one more factor of a pick's weight
  const Vector* selection_bias = nullptr;
};

// out[t] = the weighted sum of the experts that row t picks, added in the order of its picks.
struct ExpertsOp {
  Tensor x;
  Tensor logits;  // [rows, experts]
  Tensor out;
  RouterSpec router;
  Gating gating;
  std::span<const ExpertSegment> segments;  // in order, covering every row once
  // Set under tensor parallelism, where the banks hold only this rank's shard of each matrix's
  // outputs; an empty shard has a null weight. It all-gathers the columns of the gated values. The
  // gated values have a row for each pick, in an order that depends only on the picks and the
  // segments, so all ranks agree on it.
  std::function<Tensor(Tensor share)> gather;
};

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
  // The scales that the FP8 types divide by: empty for 1, one for all heads, or one per head.
  std::vector<float> key_scales;
  std::vector<float> value_scales;
  // If not 0, this is a latent cache: a token's value is this many leading channels of its key, and
  // is not stored again. It is less than head_dim.
  int latent_dim = 0;

  [[nodiscard]] int value_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }
};

// How far back a layer's tokens attend. At most one member is set; neither means full attention.
struct AttentionWindow {
  std::optional<int> window;  // sliding window: this many tokens, the query included
  std::optional<int> chunk;   // chunked attention: back to the last multiple of this

  // The first key that token `index` sees. It never decreases as `index` grows.
  [[nodiscard]] int first_visible(int index) const {
    if (chunk) return index / *chunk * *chunk;
    return window ? std::max(0, index + 1 - *window) : 0;
  }

  bool operator==(const AttentionWindow&) const = default;
};

// Tokens [begin, end) of a sequence.
struct TokenRange {
  int begin = 0;
  int end = 0;
};

// Consecutive tokens of one sequence, as consecutive rows of a step.
struct SequenceSpan {
  int first_row = 0;
  int num_tokens = 0;
  int first_index = 0;  // of the first token, within its sequence
  // Token i lives in block_table[i / kBlockSize]. Entries outside the tokens' attention window are
  // not read.
  std::span<const BlockId> block_table;
  // The sequence's images. Under AttentionOp::has_bidirectional_images, none may cross the span's
  // end.
  std::span<const TokenRange> images;
};

struct AttentionOp {
  Tensor q;    // [tokens, heads * head_dim]; with no rows if k and v are only to be stored
  Tensor k;    // [tokens, kv_heads * head_dim], as is v; with no rows if the store has them already
  Tensor v;    // ignored by a latent cache
  Tensor out;  // [tokens, heads * value_dim]
  std::span<const SequenceSpan> sequences;
  float scale = 1.0F;
  AttentionWindow attention_window;
  // Whether a token of an image also sees the later tokens of that image.
  bool has_bidirectional_images = false;
  // Soft-capping: after `scale`, a score becomes cap * tanh(score / cap). The cap is positive.
  std::optional<float> score_cap;
  // Attention sinks, [tokens, heads], or no rows for none. Each is a logit that joins its softmax's
  // denominator and has no value. Neither `scale` nor the cap applies to it.
  Tensor sinks;

  [[nodiscard]] TokenRange visible_keys(const SequenceSpan& sequence, int index) const {
    TokenRange keys{attention_window.first_visible(index), index + 1};
    if (!has_bidirectional_images) return keys;
    for (const TokenRange& image : sequence.images) {
      if (image.begin <= index && index < image.end) keys.end = image.end;
    }
    return keys;
  }
};

// The rows of latent attention's up-projection: for each head, those of its key and then its value.
struct LatentShape {
  int num_heads = 0;
  int key_dim = 0;  // without the rotated channels
  int value_dim = 0;

  [[nodiscard]] int head_rows() const { return key_dim + value_dim; }
};

// Rows [begin, end) use `projection`.
struct ProjectionSegment {
  int begin = 0;
  int end = 0;
  Projection projection;
};

// Causal multi-head latent attention (MLA). The up-projection turns a token's latent into each
// head's key and value, and every head's key ends with the same rotated channels. A sequence's
// latents all pass through the up-projection of the row that attends to them.
struct LatentAttentionOp {
  LatentShape shape;
  // [tokens, heads * key_dim]; with no rows if the latents are only to be stored. The op may
  // overwrite it.
  Tensor q;
  Tensor rotated_q;  // [tokens, heads * rotated channels]
  Tensor latents;    // [tokens, latent_dim + rotated channels]; with no rows if already stored
  Tensor out;        // [tokens, heads * value_dim]
  // The up-projections, with weights from make_split_weight(). In order, covering q's rows once.
  std::span<const ProjectionSegment> segments;
  std::span<const SequenceSpan> sequences;
  float scale = 1.0F;
};

// Bidirectional attention with no cache, within each group: an image, a tile or an encoder's input.
struct WholeAttentionOp {
  Tensor q;  // [tokens, heads * head_dim]
  Tensor k;  // [tokens, kv_heads * head_dim], as is v
  Tensor v;
  Tensor out;  // as q
  int head_dim = 0;
  std::span<const TokenRange> groups;  // of rows; in order, covering every row once
  float scale = 1.0F;
  std::optional<int> reach;  // if set, a token sees only the keys at most this many rows away
  // [heads, 2n + 1], or no rows for none. After `scale`, a score gets the entry n + d of its head,
  // where d is the key's row minus the query's, clamped to [-n, n].
  Tensor distance_bias;

  [[nodiscard]] TokenRange visible_keys(TokenRange group, int row) const {
    if (!reach) return group;
    return {row - std::min(*reach, row - group.begin),
            row + std::min(*reach, group.end - 1 - row) + 1};
  }
};

// Consecutive tokens of one sequence, as a recurrent layer sees them. No slot that one span of a
// step writes may be read or written by another.
struct StateSpan {
  struct Snapshot {
    int num_tokens = 0;  // of the span, at least 1
    BlockId slot = 0;
  };

  int first_row = 0;
  int num_tokens = 0;
  std::optional<BlockId> from;      // the state before the first token; unset is zeros
  BlockId to = 0;                   // gets the state after the last; it may be `from`
  std::vector<Snapshot> snapshots;  // slots that get intermediate states, in token order
};

inline constexpr int kMaxConvWidth = 64;

// out[t, c] = activation(bias[c] + sum over j of taps[c, j] * x[t - width + 1 + j, first_column +
// c]). A state is the last width - 1 rows of those columns of x.
struct ConvOp {
  Tensor x;
  const Vector* taps = nullptr;
  Tensor out;  // [tokens, channels]; must not overlap x
  std::span<const StateSpan> sequences;
  const Vector* bias = nullptr;  // may be null
  std::optional<Activation> activation;
  int first_column = 0;
};

struct DeltaShape {
  int num_key_heads = 0;
  int num_value_heads = 0;  // a multiple of the above
  int key_dim = 0;
  int value_dim = 0;

  [[nodiscard]] int key_size() const { return num_key_heads * key_dim; }
  [[nodiscard]] int value_size() const { return num_value_heads * value_dim; }
  [[nodiscard]] int qkv_size() const { return 2 * key_size() + value_size(); }
  // The floats of a state: [value heads, key_dim, value_dim], in an order of the backend's own.
  [[nodiscard]] int state_size() const { return value_size() * key_dim; }
};

// The gated delta rule. For each token and value head, with q and k of unit length:
//   S *= exp(-exp(a_log) * softplus(a + dt_bias));  S += k (sigmoid(b) * (v - S'k))';
//   out = S'q / sqrt(key_dim).
struct DeltaOp {
  DeltaShape shape;
  Tensor qkv;  // [tokens, qkv_size]; the op may overwrite it
  Tensor a;    // [tokens, value heads], as is b
  Tensor b;
  const Vector* a_log = nullptr;
  const Vector* dt_bias = nullptr;
  Tensor out;  // [tokens, value_size]
  std::span<const StateSpan> sequences;
  int first_head = 0;  // the entry of `a_log` and `dt_bias` that belongs to the first value head
};

struct ScanShape {
  int num_heads = 0;
  int head_dim = 0;
  int num_groups = 0;  // of consecutive heads that share B and C; divides num_heads
  int state_dim = 0;

  [[nodiscard]] int x_size() const { return num_heads * head_dim; }
  [[nodiscard]] int b_size() const { return num_groups * state_dim; }
  [[nodiscard]] int xbc_size() const { return x_size() + 2 * b_size(); }
  // The floats of a state: [heads, state_dim, head_dim], in an order of the backend's own.
  [[nodiscard]] int state_size() const { return x_size() * state_dim; }
};

// Mamba-2's selective scan. For each token and head, with
// step = clamp(softplus(dt + dt_bias), min_step, max_step):
//   S = exp(-exp(a_log) * step) * S + B (step * x)';  out = S'C + d * x.
struct ScanOp {
  ScanShape shape;
  Tensor xbc;                     // [tokens, xbc_size]: x, then B, then C
  Tensor dt;                      // [tokens, heads]
  const Vector* a_log = nullptr;  // one value for each head, as are the next two
  const Vector* dt_bias = nullptr;
  const Vector* d = nullptr;
  // The op computes as many heads as `out` has room for, starting at `first_head`. The states hold
  // only those, so every op on one store must compute the same heads.
  Tensor out;
  std::span<const StateSpan> sequences;
  float min_step = 0;
  float max_step = std::numeric_limits<float>::infinity();
  int first_head = 0;
};

struct LogprobsMode {
  bool is_processed = false;  // taken after every step of sampling, not before
  bool gives_logits = false;  // with no softmax
};

// What to do with one row of logits.
struct SampleOp {
  // If set, nothing is drawn: this token is only scored.
  std::optional<TokenId> known_token;
  std::optional<int> num_top_logprobs;  // unset: no logprobs
  const SamplingParams* params = nullptr;
  std::span<const TokenId> prompt;
  std::span<const TokenId> output;  // the last may be a token_in_slot()
  std::span<const TokenId> banned;
  std::uint64_t seed = 0;
  int choice_index = 0;  // overrides the index in `params`, which several choices share
  LogprobsMode logprobs_mode;
  std::span<const std::uint32_t> mask;  // as Engine::allow_tokens takes it; empty allows all
  // If set, this slot gets the chosen token, or 0 if there is none. No row of a step may read a
  // slot that a row of the same step writes.
  std::optional<int> token_slot;
};

struct Sampled {
  enum class Status : std::uint8_t { kOk, kNotFinite, kNothingAllowed };

  Status status = Status::kOk;
  TokenLogprobs token;  // only its id, unless logprobs were asked for
};

}  // namespace graft
