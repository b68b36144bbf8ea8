#pragma once

#include <cstdint>

namespace graft::cuda {

// An array in the stream's table (see Stream).
template <class T>
struct TableList {
  const T* values = nullptr;
  int count = 0;
};

// The bias and penalty count of one token. `num_outputs` excludes the last output token, which the
// host may not know yet.
struct TokenEdit {
  static constexpr int kUnseen = -1;

  std::int32_t id = 0;
  float bias = 0;
  int num_outputs = kUnseen;  // 0 for a token that is only in the prompt
};

struct TokenBan {
  static constexpr std::int32_t kAlways = -1;

  std::int32_t id = 0;
  std::int32_t after = kAlways;  // otherwise the ban holds only if this is the last output token
};

struct ScoredToken {
  std::int32_t id;
  float value;
};

// `logprob` and `rank` are set only if Scoring::is_needed.
struct SampleOutcome {
  enum Status : std::int32_t { kOk, kNotFinite, kNothingAllowed };

  Status status;
  std::int32_t token;
  float logprob;
  int rank;
};

// A SampleOp, as the kernel takes it.
struct SampleRow {
  struct Adjustment {
    bool is_needed = false;
    bool has_output = false;
    std::int32_t last_token = 0;  // of the output; a negative value means token_slots[~last_token]
    float repetition_penalty = 1;
    float frequency_penalty = 0;
    float presence_penalty = 0;
    TableList<std::int32_t> allowed;  // empty allows all
    TableList<TokenEdit> edits;       // of distinct tokens
    TableList<TokenBan> bans;
  };

  // `top_p` and `uniform` are fixed-point fractions in units of 2^-64.
  struct Draw {
    float temperature = 0;  // 0 is greedy
    float min_p = 0;
    int top_k = 0;            // 0 is off
    std::uint64_t top_p = 0;  // likewise
    std::uint64_t uniform = 0;
  };

  struct Scoring {
    bool is_needed = false;
    bool is_processed = false;
    bool gives_logits = false;
    int num_top = 0;  // at most the size of the vocabulary
    TableList<std::int32_t> chosen;
    ScoredToken* out = nullptr;  // the top tokens, and then the chosen ones
  };

  TableList<std::uint32_t> mask;  // empty allows all
  std::int32_t known_token = -1;  // negative if a token is to be chosen
  Adjustment adjustment;
  Draw draw;
  Scoring scoring;
  SampleOutcome* outcome = nullptr;
  std::int32_t* token_slot = nullptr;
};

// With more threads, each would have too few registers.
inline constexpr int kMaxSampleThreads = 512;

// Arguments of sample_rows, which runs one thread block per row. blockDim.x must be a power of two.
struct SampleArgs {
  const float* logits;
  const SampleRow* rows;
  const std::int32_t* token_slots;
  // Two scratch matrices, whose rows are aligned to 16 bytes.
  float* adjusted;
  float* weights;
  int scratch_stride;
  int vocab_size;
};

}  // namespace graft::cuda
