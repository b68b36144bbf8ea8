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

  [[nodiscard]] Row rows(int first, int count = 1) const {
    return Row(values).subspan(product(first, cols), product(count, cols));
  }
};

// The embedding, each layer, and the logprobs.
using Trace = std::vector<Stage>;

void to_logprobs(std::span<float> logits) {
  const float best = *std::ranges::max_element(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  for (float& logit : logits) logit -= best + static_cast<float>(std::log(sum));
}

// A model with an optional adapter, which runs one sequence and keeps what each stage gives.
class Tracer {
 public:
  Tracer(const EngineOptions& options, const std::optional<std::filesystem::path>& adapter,
         ThreadPool& pool, const cpu::KernelTable* kernels)
      : loaded_(options, pool, probe_process_limits().memory_available_bytes, {.kernels = kernels}),
        adapter_(adapter ? load_adapter_for(options, loaded_.modules(), *adapter) : nullptr) {}

  [[nodiscard]] std::string_view backend_name() const { return loaded_.backend().name(); }

  // If `inputs` is given, each stage's output is recorded and then overwritten with the same stage
  // of `inputs`, which the next stage reads.
  [[nodiscard]] Trace run(std::span<const TokenId> tokens, int num_decoded,
                          const Trace* inputs) const {
    require_known(tokens);
    const int size = static_cast<int>(tokens.size());
    std::vector<BlockId> blocks(ceil_div(size, kBlockSize));
    std::iota(blocks.begin(), blocks.end(), 0);
    KvCache cache = loaded_.make_cache_for_one(static_cast<int>(blocks.size()), size);
    const std::size_t num_groups = loaded_.cache_plan().costs(loaded_.backend()).groups.size();
    Trace trace;
    for (int begin = 0, end = size - num_decoded; begin < size; begin = end++) {
      Step step = make_step(tokens.first(end), begin);
      step.cache = &cache;
      step.sequences.assign(num_groups, {{0, end - begin, begin, blocks}});
      run_step(step, begin, inputs, trace);
    }
    return trace;
  }

 private:
  void require_known(std::span<const TokenId> tokens) const {
    const int size = adapter_ ? adapter_->info().vocab_size : loaded_.model().vocab_size();
    const auto is_known = [size](TokenId id) { return id >= 0 && id < size; };
    if (!tokens.empty() && std::ranges::all_of(tokens, is_known)) return;
    throw RequestError(fmt::format("tokens must be one or more ids from 0 to {}.", size - 1));
  }

  [[nodiscard]] Step make_step(std::span<const TokenId> tokens, int begin) const {
    const int count = static_cast<int>(tokens.size()) - begin;
    Step step{.rows = {&loaded_.backend()}};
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

  void run_step(Step& step, int begin, const Trace* inputs, Trace& trace) const {
    Backend& backend = loaded_.backend();
    std::size_t stage = 0;
    const auto keep = [&](Tensor output) {
      if (stage == trace.size()) trace.push_back({output.cols});
      std::ranges::copy(backend.read(output), std::back_inserter(trace[stage++].values));
    };
    step.after_layer = [&](int /*layer*/, Tensor hidden) {
      keep(hidden);
      if (inputs != nullptr) backend.write((*inputs)[stage - 1].rows(begin, hidden.rows), hidden);
    };
    const Arena::Scope memory(backend.arena());
    keep(loaded_.model().logits(step.output_rows, loaded_.model().forward(step)));
    Stage& head = trace.back();
    for (int row = begin; row < begin + step.rows.count(); ++row) {
      to_logprobs(std::span(head.values).subspan(product(row, head.cols), head.cols));
    }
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

double stage_error(const Trace& reference, const Trace& fast, std::size_t stage, int num_tokens) {
  // A floor on the denominator, relative to the stage's output. Without it, float32 noise in the
  // residual stream would look like a large error in a layer that adds almost nothing.
  constexpr double kLeastShareAdded = 1e-4;
  const bool is_head = stage + 1 == reference.size();
  double total = 0;
  for (int token = 0; token < num_tokens; ++token) {
    const Row expected = reference[stage].rows(token);
    const Row input = stage == 0 || is_head ? Row() : reference[stage - 1].rows(token);
    const double added = std::max(distance(expected, input, is_head),
                                  kLeastShareAdded * distance(expected, {}, is_head));
    const double error = distance(expected, fast[stage].rows(token), is_head);
    // Where the reference is not finite, the fault is the model's.
    if (error != 0 && std::isfinite(added)) total += error < added ? error / added : 1;
  }
  return total / num_tokens;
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

PathAgreement hold_against(const Trace& reference, const Tracer& fast,
                           std::span<const TokenId> tokens) {
  const int num_tokens = static_cast<int>(tokens.size());
  const Trace guided = fast.run(tokens, num_tokens / kDecodedOneIn, &reference);
  PathAgreement agreement{std::string(fast.backend_name())};
  for (std::size_t stage = 0; stage < reference.size(); ++stage) {
    agreement.errors.push_back(stage_error(reference, guided, stage, num_tokens));
    if (!agreement.first_departure && agreement.errors.back() > kMaxError) {
      agreement.first_departure = static_cast<int>(stage);
    }
  }
  agreement.kl = mean_kl(reference.back(), fast.run(tokens, 0, nullptr).back(), num_tokens);
  return agreement;
}

}  // namespace

PathAgreement compare_paths(const EngineOptions& options, const std::vector<TokenId>& tokens,
                            const std::optional<std::filesystem::path>& adapter,
                            const cpu::KernelTable* kernels) {
  check_options(options);
  ThreadPool pool(num_threads_of(options, probe_process_limits()));
  EngineOptions each = options;
  each.dtype = "float32";
  each.device = "cpu";
  const Trace reference = Tracer(each, adapter, pool, nullptr).run(tokens, 0, nullptr);

  each.dtype = "auto";
  each.device = kernels == nullptr ? options.device : "cpu";
  PathAgreement agreement;
  start_on_best_device(each, [&](const EngineOptions& settled) {
    agreement = hold_against(reference, Tracer(settled, adapter, pool, kernels), tokens);
  });
  return agreement;
}

PathAgreement compare_paths(const EngineOptions& options, const std::vector<TokenId>& tokens,
                            const std::optional<std::filesystem::path>& adapter) {
  return compare_paths(options, tokens, adapter, nullptr);
}

}  // namespace graft
