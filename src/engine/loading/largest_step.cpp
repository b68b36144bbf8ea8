#include "engine/loading/largest_step.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "engine/images/prompt_images.h"
#include "engine/options.h"
#include "engine/pooling/input_stepper.h"
#include "engine/runner.h"
#include "vision/vision.h"

namespace graft {
namespace {

int whole_image_tokens(const Model& model) {
  return model.vision() != nullptr && model.has_bidirectional_images() ? kMaxWholeImageTokens : 0;
}

struct StepLimits {
  int num_tokens = 0;
  int num_sequences = 0;
  int length = 0;  // of a sequence
};

StepLimits step_limits_of(const EngineOptions& options, const LoadedModel& loaded) {
  const int length = options.max_model_len.value_or(loaded.max_length());
  const int budget = step_tokens_of(options, loaded.backend());
  // A whole input may exceed the budget, and then has a step to itself.
  const int most_tokens = loaded.model().is_bidirectional() ? std::max(budget, length) : budget;
  const auto num_tokens = static_cast<int>(std::min<std::size_t>(
      {product(most_tokens) + whole_image_tokens(loaded.model()),
       product(options.max_num_seqs, length), std::numeric_limits<int>::max()}));
  return {num_tokens, std::min(options.max_num_seqs, num_tokens), length};
}

// A layer keeps a few tensors of the widest size, and a dozen narrower ones.
std::size_t estimate_step_bytes(const LoadedModel& loaded, int num_tokens) {
  int widest = 0;
  const Module& head = loaded.modules().head();
  for (const Module& module : loaded.modules().all()) {
    if (module.kind == Module::Kind::kLinear) widest = std::max(widest, module.rows);
    // Latent attention gives each head a query and an output as wide as the latent.
    if (module.split) widest = std::max(widest, module.split->num_heads * module.cols);
  }
  const std::size_t floats_per_token = product(4, widest) + product(12, head.cols);
  return (num_tokens * floats_per_token + product(kLogitRows, head.is_absent() ? 0 : head.rows)) *
         sizeof(float);
}

// Queues the ops of the largest steps on a backend that runs none of them. So every sequence may
// use the same block and the same slot of a cache that has only one of each.
class DryRun {
 public:
  DryRun(const EngineOptions& options, const LoadedModel& loaded, const StepLimits& limits)
      : model_(loaded.model()),
        backend_(loaded.backend()),
        heads_(model_, loaded.modules()),
        has_logits_(!loaded.modules().head().is_absent()),
        hidden_size_(loaded.modules().head().cols),
        adapter_rank_(options.max_lora_rank.value_or(kUsualRank)),
        limits_(limits),
        blocks_(ceil_div(limits.length, kBlockSize)),
        num_groups_(loaded.cache_plan().costs(backend_).groups.size()),
        cache_(loaded.make_cache_for_one(1, limits.num_tokens)) {}

  void run() {
    if (model_.is_bidirectional()) {
      run_inputs(limits_.length);
      return run_inputs(
          std::min(ceil_div(limits_.num_tokens, limits_.num_sequences), limits_.length));
    }
    run_step(limits_.num_tokens);
    run_step(limits_.num_sequences);  // decoding splits its work in other ways
    if (const Vision* vision = model_.vision()) run_tower(*vision);
  }

  // After run(): what the largest image holds outside the arena.
  [[nodiscard]] std::size_t image_bytes() const { return image_bytes_; }

 private:
  static constexpr int kUsualRank = 128;

  // No adapter is loaded yet, so this reserves room for LoRA's intermediate A x: three projections
  // of one input, each summed in up to eight parts.
  void allocate_for_adapters(int num_rows) {
    backend_.arena().allocate<float>(product(num_rows, std::min(adapter_rank_, 1024), 3 * 8));
  }

  // Gives each sequence one token, and the remaining tokens to the first sequences.
  [[nodiscard]] Step make_step(int num_tokens) {
    // Only the first sequence gets the full length; the others are capped at this. Caches rarely
    // hold many sequences of a million tokens, and their block tables would be large.
    constexpr int kLengthOfMany = 8192;
    Step step{.rows = {&backend_}, .cache = &cache_};
    step.sequences.resize(num_groups_);
    for (int left = limits_.num_sequences; left > 0; --left) {
      const int first_row = step.rows.count();
      const int count = std::min(num_tokens - first_row - (left - 1), limits_.length);
      const int end = first_row == 0 ? limits_.length
                                     : std::max(count, std::min(limits_.length, kLengthOfMany));
      const auto table = std::span(blocks_).first(ceil_div(end, kBlockSize));
      for (auto& spans : step.sequences) spans.push_back({first_row, count, end - count, table});
      step.states.push_back({first_row, count, 0, 0});
      for (int index = end - count; index < end; ++index) {
        step.positions.push_back({index, index, index});
      }
      step.rows.append(count, nullptr);
    }
    step.tokens.resize(step.rows.count());
    step.output_rows = step.rows;  // as for the logprobs of a prompt
    step.output_indexes.resize(step.rows.count());
    std::iota(step.output_indexes.begin(), step.output_indexes.end(), 0);
    return step;
  }

  // Fills a bidirectional model's step with inputs of this length.
  void run_inputs(int length) {
    const Arena::Scope scope(backend_.arena());
    allocate_for_adapters(limits_.num_tokens);
    Step step{.rows = {&backend_}, .output_rows = {&backend_}};
    while (const int count = std::min(length, limits_.num_tokens - step.rows.count())) {
      append_input(std::vector<TokenId>(count), {}, {0, count}, nullptr, step);
    }
    run_heads(model_.forward(step));
  }

  // A task by token runs its head on every row, and may copy the rows first.
  void run_heads(Tensor hidden) {
    const PoolingPlan& plan = heads_.plan_of(nullptr);
    for (const Task task : plan.tasks) {
      if (task == Task::kGenerate) continue;
      const Arena::Scope scope(backend_.arena());
      const int width = hidden.cols * (is_by_token(task) ? 1 : static_cast<int>(plan.modes.size()));
      const int num_rows = is_by_token(task) ? hidden.rows : limits_.num_sequences;
      heads_(backend_, nullptr, task, backend_.allocate(num_rows, width));
    }
  }

  void run_step(int num_tokens) {
    const Arena::Scope scope(backend_.arena());
    allocate_for_adapters(num_tokens);
    if (const Vision* vision = model_.vision()) {
      backend_.allocate(num_tokens, vision->num_feature_levels() * hidden_size_);
    }
    const Tensor hidden = model_.forward(make_step(num_tokens));
    run_heads(hidden);
    if (!has_logits_) return;
    Rows rows{&backend_};
    rows.append(std::min(hidden.rows, kLogitRows), nullptr);
    const SamplingParams params;
    const std::vector<SampleOp> ops(rows.count(), {.params = &params});
    backend_.sample(model_.logits(rows, hidden.slice(0, rows.count())), ops);
  }

  // Patch embedding needs real pixels, so it runs on a small image. Only the later stages run at
  // the size of the largest tile.
  void run_tower(const Vision& vision) {
    const int side = vision.shape().token_size();
    const std::vector<std::uint8_t> black(product(side, side, kNumChannels));
    std::shared_ptr<const TiledImage> image;
    try {
      image = vision.prepare({side, side, black});
    } catch (const RequestError&) {
      return;  // the checkpoint has no processor, so no image will come
    }
    const Arena::Scope scope(backend_.arena());
    TilePass pass{&backend_, nullptr, &image->tiles().front(), &image->values(), vision.shape()};
    const Tensor embedded = vision.embed(pass);
    const int num_class_rows = embedded.rows - pass.patch_grid().area();

    Bitmap largest = *pass.tile;
    largest.size = vision.largest_tile(limits_.length).value_or(largest.size);
    pass.tile = &largest;
    const Tensor hidden =
        backend_.allocate(pass.patch_grid().area() + num_class_rows, embedded.cols);
    allocate_for_adapters(std::min(hidden.rows, limits_.num_tokens));
    if (vision.num_layers() > 1) {  // it may attend in windows, where the last layer does not
      const Arena::Scope stage(backend_.arena());
      vision.run_layer(0, pass, hidden);
    }
    if (vision.num_layers() > 0) vision.run_layer(vision.num_layers() - 1, pass, hidden);
    const Tensor features = vision.project(pass, hidden);
    image_bytes_ =
        sizeof(float) * (product(hidden.rows, hidden.cols) +
                         product(features.rows, features.cols, vision.num_feature_levels()));
  }

  const Model& model_;
  Backend& backend_;
  Heads heads_;
  bool has_logits_;
  int hidden_size_;
  int adapter_rank_;
  StepLimits limits_;
  std::vector<BlockId> blocks_;
  std::size_t num_groups_;  // of the cache
  KvCache cache_;
  std::size_t image_bytes_ = 0;
};

}  // namespace

int max_chunk_tokens(const EngineOptions& options, const LoadedModel& loaded) {
  return std::max(step_tokens_of(options, loaded.backend()), whole_image_tokens(loaded.model()));
}

std::size_t reserve_largest_step(const EngineOptions& options, const LoadedModel& loaded) {
  const StepLimits limits = step_limits_of(options, loaded);
  if (!loaded.gpu()) return estimate_step_bytes(loaded, limits.num_tokens);
  try {
    DryRun dry_run(options, loaded, limits);
    const std::size_t arena_bytes = loaded.backend().reserve_arena([&] { dry_run.run(); });
    return arena_bytes + dry_run.image_bytes();
  } catch (...) {
    rethrow_as_gpu_refusal();
  }
}

}  // namespace graft
