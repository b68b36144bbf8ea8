#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "graft/engine.h"

// What `graft check` and `graft bench` learn of a checkpoint, its adapters and the machine without
// serving them.

namespace graft {

// The first error with a given Fault, and the number of errors with that Fault.
struct Problem {
  Fault fault = Fault::kOther;
  std::string subject;
  std::string message;
  int count = 1;
};

struct FormatGroup {
  std::string format;  // such as "AWQ 4-bit, groups of 128"
  std::vector<std::string> modules;
  std::uint64_t num_parameters = 0;
};

struct SkippedTensors {
  std::string reason;  // a clause that completes "skipped because ..."
  std::vector<std::string> names;
};

struct AdapterFacts {
  std::vector<Problem> problems;  // if there are any, nothing else is set
  int rank = 0;                   // the largest of any module
  std::vector<std::string> lora_modules;
  std::vector<std::string> replaced_modules;  // in whole or in part
  bool is_untrained = false;               // it has LoRA, and A or B is all zeros in every module
  std::vector<TokenId> invocation_tokens;  // of an aLoRA
  std::vector<std::string> warnings;
  std::vector<Task> tasks;  // this and the next are as in AdapterInfo
  PoolingInfo pooling;
};

struct LinearShape {
  std::string name;
  int outputs = 0;
  int inputs = 0;
};

struct CheckpointFacts {
  std::vector<Problem> problems;
  // Empty if a problem prevented building the model. The fields below are then unset.
  std::string model_type;
  int vocab_size = 0;
  int max_model_len = 0;
  std::vector<TokenId> eos_token_ids;
  std::vector<FormatGroup> formats;  // the largest first
  std::vector<SkippedTensors> skipped;
  std::vector<std::string> assumed;  // such as "rope_theta = 10000"
  std::string config_json;           // with any overrides applied

  std::string stored_head;  // its name, or empty if the model shares its embeddings
  // Unset unless values were read and a head is stored.
  std::optional<bool> head_equals_embedding;
  bool may_be_rescaled = false;
  bool is_awq = false;

  std::size_t stored_bytes = 0;     // of the tensors that are used
  std::size_t sequence_bytes = 0;   // the cache for one sequence of max_model_len
  std::size_t available_bytes = 0;  // to this process

  std::vector<AdapterFacts> adapters;

  std::vector<LinearShape> linears;  // the plain linear layers, so neither experts nor the head

  // The GPU that an engine would try first, if any, and how much of its memory it could take.
  std::string gpu_name;
  std::size_t gpu_available_bytes = 0;

  std::vector<Task> tasks;  // this and the next are as in EngineInfo
  PoolingInfo pooling;
};

// Checks a checkpoint and its adapters. Unlike loading, it continues after a bad module. Without
// `reads_values` it reads only the checkpoint's configs and tensor headers, so the files may be
// sparse, with no tensor data. Throws OptionError.
CheckpointFacts inspect_checkpoint(const EngineOptions& options,
                                   const std::vector<std::filesystem::path>& adapters,
                                   bool reads_values);

// How closely the fast path matches the reference backend. Each stage of the fast path is given the
// reference's input, so errors do not carry over from earlier stages.
struct PathAgreement {
  std::string instruction_set;
  // For the embedding, each layer, and the head: the mean over tokens of min(1, |fast - reference|
  // / |what the stage adds in the reference|).
  std::vector<double> errors;
  std::optional<int> first_departure;  // index of the first error too large for rounding
  double kl = 0;                       // KL(reference || fast) end to end, in nats per token

  // The default task. If it pools, `kl` is 0 and these hold what each path gives end to end: as
  // Output::values does, but with no normalization or activation.
  Task task = Task::kGenerate;
  std::vector<float> reference_values;
  std::vector<float> fast_values;
  int num_values_per_row = 0;
};

// Runs `tokens` on the CPU's reference and then on the fast path of the device that the options
// choose, with one model in memory at a time. `adapter` is a PEFT folder. Throws as Engine's
// constructor and load_adapter do.
PathAgreement compare_paths(const EngineOptions& options, const std::vector<TokenId>& tokens,
                            const std::optional<std::filesystem::path>& adapter = {});
// The same with Request::token_type_ids, which a cross-encoder's pair of texts needs.
PathAgreement compare_paths_with_types(const EngineOptions& options,
                                       const std::vector<TokenId>& tokens,
                                       const std::optional<std::filesystem::path>& adapter,
                                       const std::vector<int>& token_type_ids);

// The peak rates per second of an engine's threads and kernels, measured without a model.
struct MachineLimits {
  std::string instruction_set;
  int num_threads = 0;
  double read_bytes = 0;  // from memory that no cache holds
  // Multiply-adds in registers: of int8 by 4-bit codes, of int8 by int8, and in float32.
  double int4 = 0;
  double int8 = 0;
  double float32 = 0;
  // On a GPU, its name and the multiply-adds of a large dense product. read_bytes is then the GPU's
  // as well, and the CPU's three rates are 0.
  std::string gpu_name;
  double gpu_multiply_adds = 0;
};

// Takes about a second and up to 1 GiB. It reads no model, so it measures a GPU even if the model
// would not fit on it. Throws OptionError.
MachineLimits measure_limits(const EngineOptions& options);

// The cost to one token of each key that it attends to, summed over the layers that have the same
// attention window.
struct AttentionWork {
  std::optional<int> window;  // sliding window size
  std::optional<int> chunk;   // chunked attention size; with neither, full attention
  double multiply_adds = 0;
  double cache_bytes = 0;
};

// The cost of one token's forward pass.
struct TokenWork {
  // Multiply-adds with weights and recurrent states, of the kinds in MachineLimits. On a GPU, all
  // are counted in float32.
  double int4 = 0;
  double int8 = 0;
  double float32 = 0;
  // The bytes that those multiply-adds read, in their in-memory format. No byte counts twice.
  double weight_bytes = 0;
  double expert_bytes = 0;
  double adapter_bytes = 0;
  double state_bytes = 0;
  std::vector<AttentionWork> attention;
};

struct ModelWork {
  // In both vectors, entry 0 is for the base model and entry i + 1 for adapter i.
  std::vector<TokenWork> unsampled;  // of a token whose logits nobody reads
  std::vector<TokenWork> sampled;
  double all_expert_bytes = 0;
};

// Runs one text token through the model, counting the work instead of computing it. Each matrix is
// packed to measure it and then dropped. Throws as Engine's constructor and load_adapter do.
ModelWork count_work(const EngineOptions& options,
                     const std::vector<std::filesystem::path>& adapters);

}  // namespace graft
