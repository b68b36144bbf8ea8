#include "backend/cpu/linear.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "backend/cpu/packed_weight.h"
#include "backend/cpu/work_split.h"
#include "backend/host/host_backend.h"

namespace graft::cpu {
namespace {

// Pads the rows of a tile's sums, so that they do not map to the same cache sets.
constexpr int kSumsPadding = 16;
constexpr int kSumsFloats = kMaxTileSums + kMaxChunkTokens * kSumsPadding;
constexpr int kTokensPerLoraTask = 12;
constexpr int kValuesPerPrepareTask = 8192;

const PackedWeight& packed(const Weight* weight) {
  return *static_cast<const PackedWeight*>(weight);
}

bool has_blocks(const PanelMatrix& matrix) { return matrix.encoding == Encoding::kBlocks; }

bool take_the_same_input(const PackedWeight& a, const PackedWeight& b) {
  const auto key = [](const PanelMatrix& matrix) {
    return std::tuple(matrix.cols, matrix.block_size, has_blocks(matrix), matrix.block_layout);
  };
  return key(a.matrix()) == key(b.matrix()) && a.column_order == b.column_order;
}

enum class InputType { kFloat, kBf16, kInt16, kInt8 };

// Some rows of x, converted to the type and column order that one or more weights need.
struct Input {
  InputType type;
  Tensor source;
  const PackedWeight* like;
  void* data;
  std::ptrdiff_t stride;  // as MatmulTask::x_stride

  [[nodiscard]] void* token(int index) const {
    if (type == InputType::kInt8) return static_cast<Int8Slab*>(data) + index;
    if (type == InputType::kInt16) return static_cast<Int16Slab*>(data) + index;
    return static_cast<float*>(data) + index * stride;
  }
};

// Tokens [begin, end) of an input that has to be converted.
struct PrepareTask {
  Input input;
  int begin;
  int end;
};

// Tokens [begin, end) of one segment, and the buffer that receives their LoRA A matmul.
struct LoraTask {
  const LinearSegment* segment;
  Input x;
  Input low_rank;  // its token 0 is the segment's first
  int begin;
  int end;
};

// One output to compute: activation(op), times the multiplier for a gated pair of ops.
struct Product {
  int op;
  std::optional<int> multiplier;
};

class LinearRun {
 public:
  LinearRun(Tensor x, std::span<const LinearOp> ops, const KernelTable& kernels, ThreadPool& pool,
            Arena& arena)
      : x_(x), ops_(ops), kernels_(kernels), pool_(pool), arena_(arena) {
    for (const LinearOp& op : ops) {
      base_inputs_.push_back(input_for(op, packed(op.weight)));
      plan_lora(op);
    }
    int widest = 0;
    for (const Input& input : inputs_) widest = std::max(widest, input.like->matrix().cols);
    for (int thread = 0; thread < pool.num_threads(); ++thread) {
      scratch_.push_back({arena.allocate_bytes(kMatmulScratchBytes),
                          arena.allocate<float>(kSumsFloats), arena.allocate<float>(kSumsFloats),
                          arena.allocate<float>(widest)});
    }
  }

  void run(std::span<const Product> products, Activation activation) {
    // Every pass is in the order of x's rows, so that a thread keeps to the same rows.
    std::ranges::stable_sort(prepare_tasks_, {}, [](const PrepareTask& task) {
      return task.input.source.row(task.begin);
    });
    std::ranges::stable_sort(lora_tasks_, {},
                             [](const LoraTask& task) { return task.x.source.row(task.begin); });
    pool_.run_in_shares(static_cast<int>(prepare_tasks_.size()), [&](int index, int thread) {
      const PrepareTask& task = prepare_tasks_[index];
      for (int token = task.begin; token < task.end; ++token) {
        prepare(task.input, token, scratch_[thread].row);
      }
    });
    pool_.run_in_shares(static_cast<int>(lora_tasks_.size()),
                        [&](int task, int thread) { shrink(lora_tasks_[task], scratch_[thread]); });
    std::vector<MatmulSize> sizes;
    for (const Product& product : products) {
      const LinearOp& op = ops_[product.op];
      sizes.push_back({op.out.rows, packed(op.weight).num_panels()});
    }
    std::vector<Tile> tiles = split_matmuls(sizes, pool_.num_threads());
    std::ranges::stable_sort(tiles, {}, [&](const Tile& tile) {
      return ops_[products[tile.product].op].first_row + tile.begin;
    });
    pool_.run_in_shares(static_cast<int>(tiles.size()), [&](int index, int thread) {
      compute(products[tiles[index].product], tiles[index], activation, scratch_[thread]);
    });
  }

 private:
  struct Scratch {
    std::byte* kernel;
    float* sums;
    float* multipliers;
    float* row;
  };

  [[nodiscard]] InputType input_type(const PackedWeight& weight) const {
    if (weight.takes_int8) return InputType::kInt8;
    if (weight.matrix().encoding == Encoding::kInt16) return InputType::kInt16;
    const bool is_bf16 = weight.matrix().encoding == Encoding::kBf16 && kernels_.has_bf16_dot;
    return is_bf16 ? InputType::kBf16 : InputType::kFloat;
  }

  Input allocate_input(Tensor x, const PackedWeight& weight) {
    const InputType type = input_type(weight);
    const int cols = weight.matrix().cols;
    if (type == InputType::kInt8) {
      return {type, x, &weight,
              arena_.allocate<Int8Slab>(product(ceil_div(cols, kSlabCols), x.rows)), x.rows};
    }
    if (type == InputType::kInt16) {
      return {type, x, &weight,
              arena_.allocate<Int16Slab>(product(ceil_div(cols, kInt16SlabCols), x.rows)), x.rows};
    }
    const int stride = type == InputType::kBf16 ? cols / 2 : cols;
    return {type, x, &weight, arena_.allocate<float>(product(x.rows, stride)), stride};
  }

  Input input_for(const LinearOp& op, const PackedWeight& weight) {
    const Tensor x = x_.slice(op.first_row, op.first_row + op.out.rows);
    const InputType type = input_type(weight);
    const int cols = weight.matrix().cols;
    if (type == InputType::kFloat && weight.column_order.empty() && cols == x.cols) {
      return {type, x, &weight, x.data, cols};
    }
    // Ops that read the same rows are adjacent, so only the latest inputs can be reused.
    for (auto input = inputs_.rbegin(); input != inputs_.rend(); ++input) {
      if (input->source.data != x.data || input->source.rows != x.rows) break;
      if (input->type == type && take_the_same_input(*input->like, weight)) return *input;
    }
    const Input& input = inputs_.emplace_back(allocate_input(x, weight));
    const int tokens_per_task = std::max(1, kValuesPerPrepareTask / x.cols);
    for (int begin = 0; begin < x.rows; begin += tokens_per_task) {
      prepare_tasks_.push_back({input, begin, std::min(x.rows, begin + tokens_per_task)});
    }
    return input;
  }

  void plan_lora(const LinearOp& op) {
    std::vector<Input>& low_ranks = low_ranks_.emplace_back(op.segments.size());
    for (std::size_t i = 0; i < op.segments.size(); ++i) {
      const LinearSegment& segment = op.segments[i];
      if (segment.lora_a == nullptr) continue;
      const PackedWeight& b = packed(segment.lora_b);
      const int width = round_up(b.cols(), kPanelRows);
      const int num_tokens = segment.end - segment.begin;
      low_ranks[i] = allocate_input(
          {arena_.allocate<float>(product(num_tokens, width)), num_tokens, width}, b);
      const Input x = input_for(op, packed(segment.lora_a));
      for (int begin = segment.begin; begin < segment.end; begin += kTokensPerLoraTask) {
        lora_tasks_.push_back(
            {&segment, x, low_ranks[i], begin, std::min(segment.end, begin + kTokensPerLoraTask)});
      }
    }
  }

  void prepare(const Input& input, int token, float* buffer) const {
    const PanelMatrix& matrix = input.like->matrix();
    const std::vector<std::int32_t>& order = input.like->column_order;
    const float* row = input.source.row(token);
    if (!order.empty()) {
      std::ranges::transform(order, buffer, [&](int col) { return col < 0 ? 0.0F : row[col]; });
      row = buffer;
    } else if (matrix.cols > input.source.cols) {
      std::fill(std::copy_n(row, input.source.cols, buffer), buffer + matrix.cols, 0.0F);
      row = buffer;
    }
    void* out = input.token(token);
    if (input.type == InputType::kInt8) {
      auto* slabs = static_cast<Int8Slab*>(out);
      kernels_.round_to_int8(row, matrix.cols, matrix.block_size, slabs, input.stride);
      if (has_blocks(matrix)) kernels_.sum_groups(matrix, slabs, input.stride);
    } else if (input.type == InputType::kInt16) {
      kernels_.round_to_int16(row, matrix.cols, static_cast<Int16Slab*>(out), input.stride);
    } else if (input.type == InputType::kBf16) {
      kernels_.round_to_bf16(row, matrix.cols, static_cast<std::uint16_t*>(out));
    } else {
      std::copy_n(row, matrix.cols, static_cast<float*>(out));
    }
  }

  // The caller has set the panels, token count, sums and scratch of `task`.
  void multiply(const Weight* weight, const Input& x, int first_token, MatmulTask task) const {
    task.weight = &packed(weight).matrix();
    task.x = x.token(first_token);
    task.x_stride = x.stride;
    if (x.type == InputType::kInt16) return kernels_.int16_matmul(task);
    if (x.type != InputType::kInt8) return kernels_.float_matmul(task);
    if (has_blocks(*task.weight)) return kernels_.block_matmul(task);
    if (const auto& second_pass = packed(weight).second_pass) task.second_pass = &*second_pass;
    kernels_.int8_matmul(task);
  }

  void shrink(const LoraTask& task, const Scratch& scratch) const {
    const LinearSegment& segment = *task.segment;
    const int first = task.begin - segment.begin;
    const Tensor out = task.low_rank.source.slice(first, task.end - segment.begin);
    std::fill(out.data, out.row(out.rows), 0.0F);
    multiply(segment.lora_a, task.x, task.begin,
             {.num_panels = out.cols / kPanelRows,
              .num_tokens = out.rows,
              .sums = out.data,
              .sums_stride = out.cols,
              .scratch = scratch.kernel});
    std::for_each(out.data, out.row(out.rows), [&](float& value) { value *= segment.scale; });
    for (int row = 0; row < out.rows; ++row) prepare(task.low_rank, first + row, scratch.row);
  }

  void compute(const Product& product, const Tile& tile, Activation activation,
               const Scratch& scratch) const {
    const Tensor out = ops_[product.op].out;
    const int first = tile.first_panel * kPanelRows;
    const int count = std::min(tile.num_panels * kPanelRows, out.cols - first);
    const int stride = tile.num_panels * kPanelRows + kSumsPadding;
    if (product.multiplier) {
      compute_tile(*product.multiplier, tile, scratch.multipliers, scratch.kernel,
                   {.stride = stride,
                    .count = count,
                    .activation = Activation::kIdentity,
                    .out = scratch.multipliers,
                    .out_stride = stride});
    }
    compute_tile(product.op, tile, scratch.sums, scratch.kernel,
                 {.multipliers = product.multiplier ? scratch.multipliers : nullptr,
                  .stride = stride,
                  .count = count,
                  .activation = activation,
                  .out = out.row(tile.begin) + first,
                  .out_stride = out.cols});
  }

  // Sums one tile of an op in `memory`, and runs `epilogue` on it with each segment's gain and
  // bias.
  void compute_tile(int index, const Tile& tile, float* memory, std::byte* kernel_scratch,
                    const EpilogueTask& epilogue) const {
    const LinearOp& op = ops_[index];
    const Tensor sums{memory, tile.end - tile.begin, static_cast<int>(epilogue.stride)};
    const auto task_for = [&](int begin, int end) {
      return MatmulTask{.first_panel = tile.first_panel,
                        .num_panels = tile.num_panels,
                        .num_tokens = end - begin,
                        .sums = sums.row(begin - tile.begin),
                        .sums_stride = sums.cols,
                        .scratch = kernel_scratch};
    };
    std::fill(sums.data, sums.row(sums.rows), 0.0F);
    MatmulTask base = task_for(tile.begin, tile.end);
    if (epilogue.out != memory) base.destination = epilogue.out;
    base.destination_stride = epilogue.out_stride;
    multiply(op.weight, base_inputs_[index], tile.begin, base);

    for (std::size_t i = 0; i < op.segments.size(); ++i) {
      const LinearSegment& segment = op.segments[i];
      const int begin = std::max(tile.begin, segment.begin);
      const int end = std::min(tile.end, segment.end);
      if (begin >= end) continue;
      if (segment.lora_b != nullptr) {
        multiply(segment.lora_b, low_ranks_[index][i], begin - segment.begin, task_for(begin, end));
      }
      const int row = begin - tile.begin;
      const int first_output = segment.first_output + tile.first_panel * kPanelRows;
      EpilogueTask part = epilogue;
      part.sums = sums.row(row);
      if (part.multipliers != nullptr) part.multipliers += row * part.stride;
      part.num_tokens = end - begin;
      part.gain = values_from(segment.gain, first_output);
      part.bias = values_from(segment.bias, first_output);
      part.out += row * part.out_stride;
      kernels_.run_epilogue(part);
    }
  }

  Tensor x_;
  std::span<const LinearOp> ops_;
  const KernelTable& kernels_;
  ThreadPool& pool_;
  Arena& arena_;
  std::vector<Input> inputs_;                  // those that have to be prepared
  std::vector<Input> base_inputs_;             // for each op
  std::vector<std::vector<Input>> low_ranks_;  // for each op and segment
  std::vector<PrepareTask> prepare_tasks_;
  std::vector<LoraTask> lora_tasks_;
  std::vector<Scratch> scratch_;  // for each thread
};

// Pairs each op that writes rows of `gate` with the op that writes the same rows of `up`. Returns
// nothing if the two are split at different rows, as when an adapter replaces one of the matrices.
std::vector<Product> pair_ops(std::span<const LinearOp> ops, Tensor gate, Tensor up) {
  std::vector<Product> products;
  std::vector<int> ups;
  for (int op = 0; op < std::ssize(ops); ++op) {
    if (holds(gate, ops[op].out)) {
      products.push_back({op});
    } else {
      ups.push_back(op);
    }
  }
  if (up.rows > 0 && products.size() != ups.size()) return {};
  for (std::size_t i = 0; i < ups.size(); ++i) {
    const Tensor left = ops[products[i].op].out;
    const Tensor right = ops[ups[i]].out;
    if (left.rows != right.rows || left.data - gate.data != right.data - up.data) return {};
    products[i].multiplier = ups[i];
  }
  return products;
}

}  // namespace

void run_linear(Tensor x, std::span<const LinearOp> ops, const KernelTable& kernels,
                ThreadPool& pool, Arena& arena) {
  if (x.rows == 0) return;
  const Arena::Scope scope(arena);
  std::vector<Product> products(ops.size());
  for (int op = 0; op < std::ssize(ops); ++op) products[op].op = op;
  LinearRun(x, ops, kernels, pool, arena).run(products, Activation::kIdentity);
}

bool run_gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                      Activation activation, const KernelTable& kernels, ThreadPool& pool,
                      Arena& arena) {
  if (x.rows == 0) return true;
  const std::vector<Product> products = pair_ops(ops, gate, up);
  if (products.empty()) return false;
  const Arena::Scope scope(arena);
  LinearRun(x, ops, kernels, pool, arena).run(products, activation);
  return true;
}

}  // namespace graft::cpu
