#include "inspect/compare_paths.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "base/process_limits.h"
#include "engine/loading/adapter_loading.h"
#include "engine/loading/loaded_model.h"
#include "engine/options.h"
#include "engine/pooling/input_stepper.h"
#include "engine/pooling/pooler.h"

namespace graft {
namespace {

// Rounding to int8 causes an error of a few hundredths, as does its rerouting of some tokens to
// another expert.
constexpr double kMaxError = 0.1;
// Decode uses other kernels than prefill, so the last 1 / kDecodedOneIn of the tokens are decoded.
constexpr int kDecodedOneIn = 4;

using Row = std::span<const float>;

// The output of one stage, [tokens, cols].
struct Stage {
  int cols = 0;
  std::vector<float> values;

  [[nodiscard]] int num_rows() const {
    return cols == 0 ? 0 : static_cast<int>(values.size()) / cols;
  }
  [[nodiscard]] Row rows(int first, int count = 1) const {
    return Row(values).subspan(product(first, cols), product(count, cols));
  }
};

// The embedding, each layer, and the logprobs or the pooled values.
using Trace = std::vector<Stage>;

struct Input {
  std::span<const TokenId> tokens;
  std::span<const int> types;
};

void to_logprobs(std::span<float> logits) {
  const float best = *std::ranges::max_element(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  for (float& logit : logits) logit -= best + static_cast<float>(std::log(sum));
}

// The cache of one sequence.
struct Room {
  Room(const LoadedModel& loaded, int num_tokens)
      : blocks(ceil_div(num_tokens, kBlockSize)),
        cache(loaded.make_cache_for_one(static_cast<int>(blocks.size()), num_tokens)) {
    std::iota(blocks.begin(), blocks.end(), 0);
  }

  std::vector<BlockId> blocks;
  KvCache cache;
};

// A model with an optional adapter, which runs one sequence and keeps what each stage gives.
class Tracer {
 public:
  Tracer(const EngineOptions& options, const std::optional<std::filesystem::path>& adapter,
         ThreadPool& pool, const cpu::KernelTable* kernels)
      : loaded_(options, pool, probe_process_limits().memory_available_bytes, {.kernels = kernels}),
        adapter_(adapter ? load_adapter_for(options, loaded_.modules(), *adapter) : nullptr) {}

  [[nodiscard]] std::string_view backend_name() const { return loaded_.backend().name(); }

  // A model that serves only its adapters' heads has no task, and is refused when it is run.
  [[nodiscard]] Task task() const {
    return plan().tasks.empty() ? Task::kClassify : plan().tasks.front();
  }

  // If `guide` is given, each stage's output is recorded and then overwritten with the same stage
  // of `guide`, which the next stage reads.
  [[nodiscard]] Trace run(const Input& input, int num_decoded, const Trace* guide) const {
    require_known(input.tokens);
    return task() == Task::kGenerate ? generate(input.tokens, num_decoded, guide)
                                     : pool(input, guide);
  }

 private:
  [[nodiscard]] const PoolingPlan& plan() const {
    return adapter_ ? adapter_->pooling() : *loaded_.modules().pooling();
  }

  void require_known(std::span<const TokenId> tokens) const {
    const int size = adapter_ ? adapter_->info().vocab_size : loaded_.model().vocab_size();
    const auto is_known = [size](TokenId id) { return id >= 0 && id < size; };
    if (!tokens.empty() && std::ranges::all_of(tokens, is_known)) return;
    throw RequestError(fmt::format("tokens must be one or more ids from 0 to {}.", size - 1));
  }

  [[nodiscard]] Step make_step(std::span<const TokenId> tokens, int begin, Room& room) const {
    const int count = static_cast<int>(tokens.size()) - begin;
    Step step{.rows = {&loaded_.backend()}, .cache = &room.cache};
    const std::size_t num_groups = loaded_.cache_plan().costs(loaded_.backend()).groups.size();
    step.sequences.assign(num_groups, {{0, count, begin, room.blocks}});
    step.rows.append(count, adapter_.get());
    step.output_rows = step.rows;
    for (int row = 0, index = begin; row < count; ++row, ++index) {
      step.tokens.push_back(tokens[index]);
      step.positions.push_back({index, index, index});
      step.output_indexes.push_back(row);
    }
    step.states = {{0, count, begin > 0 ? std::optional<BlockId>(0) : std::nullopt, 0}};
    return step;
  }

  // Appends to each stage but the last, which it adds if need be.
  Tensor forward(Step& step, int begin, const Trace* guide, Trace& trace) const {
    std::size_t stage = 0;
    step.after_layer = [&](int /*layer*/, Tensor hidden) {
      if (stage == trace.size()) trace.emplace_back();
      append(hidden, trace[stage]);
      if (guide != nullptr)
        loaded_.backend().write((*guide)[stage].rows(begin, hidden.rows), hidden);
      ++stage;
    };
    const Tensor hidden = loaded_.model().forward(step);
    step.after_layer = nullptr;
    trace.resize(stage + 1);
    return hidden;
  }

  void append(Tensor output, Stage& stage) const {
    stage.cols = output.cols;
    std::ranges::copy(loaded_.backend().read(output), std::back_inserter(stage.values));
  }

  [[nodiscard]] Trace generate(std::span<const TokenId> tokens, int num_decoded,
                               const Trace* guide) const {
    const int size = static_cast<int>(tokens.size());
    Room room(loaded_, size);
    Trace trace;
    for (int begin = 0, end = size - num_decoded; begin < size; begin = end++) {
      const Arena::Scope memory(loaded_.backend().arena());
      Step step = make_step(tokens.first(end), begin, room);
      const Tensor hidden = forward(step, begin, guide, trace);
      append(loaded_.model().logits(step.output_rows, hidden), trace.back());
    }
    Stage& head = trace.back();
    for (int row = 0; row < size; ++row) {
      to_logprobs(std::span(head.values).subspan(product(row, head.cols), head.cols));
    }
    return trace;
  }

  [[nodiscard]] Sequence make_pooling_sequence(const Input& input) const {
    Request request;
    request.task = task();
    request.prompt_token_ids.assign(input.tokens.begin(), input.tokens.end());
    request.token_type_ids.assign(input.types.begin(), input.types.end());
    request.pooling.use_activation = false;
    check_task(request, plan());
    Sequence sequence{.adapter = adapter_, .tokens = request.prompt_token_ids};
    sequence.pooling = make_pooling_job(request, plan(), std::nullopt);
    return sequence;
  }

  // Every token is an output row, so that the last layer is compared on all of them.
  [[nodiscard]] Trace pool(const Input& input, const Trace* guide) const {
    Backend& backend = loaded_.backend();
    const int size = static_cast<int>(input.tokens.size());
    Sequence sequence = make_pooling_sequence(input);
    PoolingJob& job = *sequence.pooling;
    std::optional<Room> room;
    Step step{.rows = {&backend}, .output_rows = {&backend}};
    if (loaded_.model().is_bidirectional()) {
      append_input(input.tokens, job.token_types, {0, size}, adapter_.get(), step);
    } else {
      step = make_step(input.tokens, 0, room.emplace(loaded_, size));
    }
    const Arena::Scope memory(backend.arena());
    Trace trace;
    const Tensor hidden = forward(step, 0, guide, trace);

    const Chunk chunk{&sequence, 0, size};
    const auto read = Pooler(loaded_.model(), loaded_.modules(), backend, nullptr)
                          .launch({&chunk, 1}, hidden.slice(job.pooled.begin, job.pooled.end));
    backend.submit();
    for (PooledResult& result : read()) job.add(result.part);
    Output output;
    job.finish(output);
    trace.back() = {output.num_values_per_row, std::move(output.values)};
    return trace;
  }

  LoadedModel loaded_;
  std::shared_ptr<const LoraAdapter> adapter_;
};

// The L2 norm of a - b, after subtracting its mean if `is_centered`. An empty b means zeros.
double distance(Row a, Row b, bool is_centered) {
  double sum = 0;
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double difference = static_cast<double>(a[i]) - (b.empty() ? 0 : b[i]);
    sum += difference;
    squares += difference * difference;
  }
  return std::sqrt(std::abs(squares - (is_centered ? sum * sum / std::ssize(a) : 0)));
}

double stage_error(const Trace& reference, const Trace& fast, std::size_t stage, Task task) {
  // A floor on the denominator, relative to the stage's output. Without it, float32 noise in the
  // residual stream would look like a large error in a layer that adds almost nothing.
  constexpr double kLeastShareAdded = 1e-4;
  const bool is_head = stage + 1 == reference.size();
  const bool is_centered = is_head && task == Task::kGenerate;
  // A few labels' logits may all be near 0, and then only the error's absolute size matters.
  const double least_added = is_head && !is_centered && !is_embedding(task) ? 1 : 0;
  const int num_rows = reference[stage].num_rows();
  double total = 0;
  for (int row = 0; row < num_rows; ++row) {
    const Row expected = reference[stage].rows(row);
    const Row input = stage == 0 || is_head ? Row() : reference[stage - 1].rows(row);
    const double added =
        std::max({distance(expected, input, is_centered),
                  kLeastShareAdded * distance(expected, {}, is_centered), least_added});
    const double error = distance(expected, fast[stage].rows(row), is_centered);
    // Where the reference is not finite, the fault is the model's.
    if (error != 0 && std::isfinite(added)) total += error < added ? error / added : 1;
  }
  return total / std::max(num_rows, 1);
}

double mean_kl(const Stage& p, const Stage& q, int num_tokens) {
  double total = 0;
  for (std::size_t i = 0; i < p.values.size(); ++i) {
    // The last term sums to zero, and cancels the error of normalizing in float32.
    const double log_p = p.values[i];
    const double log_q = q.values[i];
    total += std::exp(log_p) * (log_p - log_q) + (std::exp(log_q) - std::exp(log_p));
  }
  return std::abs(total) / num_tokens;
}

PathAgreement hold_against(const Trace& reference, const Tracer& fast, const Input& input) {
  const int num_tokens = static_cast<int>(input.tokens.size());
  const Trace guided = fast.run(input, num_tokens / kDecodedOneIn, &reference);
  PathAgreement agreement{.instruction_set = std::string(fast.backend_name()), .task = fast.task()};
  for (std::size_t stage = 0; stage < reference.size(); ++stage) {
    agreement.errors.push_back(stage_error(reference, guided, stage, agreement.task));
    if (!agreement.first_departure && agreement.errors.back() > kMaxError) {
      agreement.first_departure = static_cast<int>(stage);
    }
  }
  Trace unguided = fast.run(input, 0, nullptr);
  Stage& head = unguided.back();
  if (agreement.task == Task::kGenerate) {
    agreement.kl = mean_kl(reference.back(), head, num_tokens);
  } else {
    agreement.reference_values = reference.back().values;
    agreement.fast_values = std::move(head.values);
    agreement.num_values_per_row = head.cols;
  }
  return agreement;
}

}  // namespace

PathAgreement compare_paths(const EngineOptions& options, const std::vector<TokenId>& tokens,
                            const std::optional<std::filesystem::path>& adapter,
                            const cpu::KernelTable* kernels,
                            const std::vector<int>& token_type_ids) {
  check_options(options);
  const Input input{tokens, token_type_ids};
  ThreadPool pool(num_threads_of(options, probe_process_limits()));
  EngineOptions each = options;
  each.dtype = "float32";
  each.device = "cpu";
  const Trace reference = Tracer(each, adapter, pool, nullptr).run(input, 0, nullptr);

  each.dtype = "auto";
  each.device = kernels == nullptr ? options.device : "cpu";
  PathAgreement agreement;
  start_on_best_device(each, [&](const EngineOptions& settled) {
    agreement = hold_against(reference, Tracer(settled, adapter, pool, kernels), input);
  });
  return agreement;
}

PathAgreement compare_paths(const EngineOptions& options, const std::vector<TokenId>& tokens,
                            const std::optional<std::filesystem::path>& adapter) {
  return compare_paths(options, tokens, adapter, nullptr);
}

PathAgreement compare_paths_with_types(const EngineOptions& options,
                                       const std::vector<TokenId>& tokens,
                                       const std::optional<std::filesystem::path>& adapter,
                                       const std::vector<int>& token_type_ids) {
  return compare_paths(options, tokens, adapter, nullptr, token_type_ids);
}

}  // namespace graft
