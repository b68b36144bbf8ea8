#include "quant/module_view.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "checkpoint/arrangement.h"
#include "checkpoint/module_names.h"

namespace graft {
namespace {

using Fusing = Format::Fusing;
using Piece = ModuleView::Piece;
using Range = ModuleView::Range;

template <std::size_t kBytes>
void transpose(const std::byte* from, std::size_t height, std::size_t stride, std::size_t width,
               std::byte* to) {
  constexpr std::size_t kTile = 32;  // keeps both sides in cache
  for (std::size_t top = 0; top < height; top += kTile) {
    for (std::size_t col = 0; col < width; ++col) {
      for (std::size_t row = top; row < std::min(top + kTile, height); ++row) {
        std::memcpy(to + (col * height + row) * kBytes, from + (row * stride + col) * kBytes,
                    kBytes);
      }
    }
  }
}

// A transposed copy of some columns of a matrix.
StoredTensor transposed(const StoredTensor& matrix, Range columns) {
  const auto [first, count] = columns;
  const Shape shape = {count, matrix.shape[0]};
  const std::size_t size = size_of(matrix.dtype);
  if (!matrix.has_values) {
    const std::size_t size_bytes = std::min(product(count, shape[1], size), matrix.bytes.size());
    return {matrix.name, matrix.dtype, shape, matrix.bytes.first(size_bytes), matrix.file, false};
  }
  std::vector<std::byte> bytes(product(matrix.shape[0], count, size));
  const auto copy = size == 1   ? transpose<1>
                    : size == 2 ? transpose<2>
                    : size == 4 ? transpose<4>
                                : transpose<8>;
  copy(matrix.bytes.data() + product(first, size), matrix.shape[0], matrix.shape[1], count,
       bytes.data());
  auto file = FileBytes::adopt(matrix.file->name(), std::move(bytes));
  return {matrix.name, matrix.dtype, shape, file->bytes(), file};
}

std::vector<Piece> pieces_under(const Ledger& ledger, const std::string& module) {
  std::vector<Piece> pieces;
  for (const StoredTensor* tensor : ledger.with_prefix(module + ".")) {
    pieces.push_back({tensor, tensor->name.substr(module.size() + 1), *tensor});
  }
  return pieces;
}

// Maps the ending of a fused tensor's name to the suffix that formats expect. A fused tensor is a
// bare parameter, so each tool names its companions differently: `rest` may be "_scale_inv",
// "_weight_scale", "_packed", ".absmax" or ".qweight".
std::string suffix_of_fused(std::string_view rest) {
  constexpr std::array<std::string_view, 9> kWhole = {
      "weight", "bias", "input_", "activation_", "output_", "qweight", "qzeros", "scales", "g_idx"};
  const std::string_view word = rest.substr(rest.empty() ? 0 : 1);
  const bool is_whole =
      std::ranges::any_of(kWhole, [&](std::string_view start) { return word.starts_with(start); });
  return is_whole ? std::string(word) : fmt::format("weight{}", rest);
}

// An expert's projection, by the parts of its name.
struct Expert {
  explicit Expert(const ModuleSpec& spec)
      : module(spec),
        group(parent_of(parent_of(spec.name))),
        index(std::stoi(std::string(leaf_of(parent_of(spec.name))))),
        projection(leaf_of(spec.name)),
        num_parts(projection == "down_proj" || spec.gate_up == GateUp::kNoGate ? 1 : 2),
        part(num_parts == 2 && projection == "up_proj" ? 1 : 0) {}

  [[nodiscard]] std::string_view fused_name() const {
    return num_parts == 1 ? projection : "gate_up_proj";
  }
  [[nodiscard]] bool is_interleaved() const {
    return num_parts == 2 && module.gate_up == GateUp::kInterleaved;
  }
  // This projection's view of a stored module that holds gate and up together, or just itself.
  [[nodiscard]] ModuleView within(std::string name, std::vector<Piece> pieces) const {
    return {.spec = {std::move(name), module.role, num_parts * module.rows, module.cols},
            .first_row = is_interleaved() ? part : part * module.rows,
            .pieces = std::move(pieces),
            .row_step = is_interleaved() ? 2 : 1};
  }

  const ModuleSpec& module;
  std::string group;
  int index;
  std::string_view projection;
  int num_parts;
  int part;
};

// Slices a piece down to one expert. A scalar, a weight_shape or a g_idx may be shared by all.
void narrow_to_expert(Piece& piece, const Expert& expert) {
  const Shape& shape = piece.whole->shape;
  const int num_experts = expert.module.num_experts;
  if (piece.suffix == "weight_shape" && shape.size() == 1) {
    if (shape[0] == 3) piece.view = slice(piece.view, 1, 2);
    return;
  }
  if (piece.whole->num_elements() == 1 || (piece.suffix.ends_with("g_idx") && shape.size() == 1)) {
    return;
  }
  Shape expected = shape;
  expected[0] = num_experts;
  piece.whole->require_shape(expected);
  piece.view = slice(piece.view, expert.index);
  const bool has_one_for_each_part = piece.suffix != "weight_shape" && piece.suffix != "bias" &&
                                     shape == Shape{num_experts, expert.num_parts};
  if (has_one_for_each_part) piece.view = slice(piece.view, expert.part);
}

// Slices a gate_up pair down to the gate or up half. The halves must be unquantized, or have been
// quantized separately.
void narrow_to_part(ModuleView& pair, const Expert& expert) {
  pair.spec.rows = expert.module.rows;
  pair.first_row = 0;
  for (Piece& piece : pair.pieces) {
    const std::int64_t size = piece.view.shape.empty() ? 1 : piece.view.shape[0];
    const bool is_shared = size % 2 != 0 || size == 0 ||
                           (piece.suffix == "weight_g_idx" && size == expert.module.cols);
    if (piece.columns) {
      const std::int64_t half = piece.columns->count / 2;
      piece.columns = {expert.part * half, half};
    } else if (!is_shared) {
      piece.view = slice(piece.view, expert.part * size / 2, size / 2);
    }
  }
}

// Whether gate and up were quantized separately and then concatenated. Even under
// Fusing::kEachProjection, some scripts quantize the pair as one matrix; then weight_shape is the
// pair's shape, or the number of scales is odd.
bool was_joined(const ModuleView& pair) {
  return std::ranges::none_of(pair.pieces, [](const Piece& piece) {
    const Shape& shape = piece.whole->shape;
    if (piece.suffix == "weight_shape") return piece.view.shape != Shape{4};
    return piece.suffix == "weight_scale" && (shape.size() < 2 || shape[1] % 2 != 0);
  });
}

bool is_bias(const Piece& piece) { return piece.suffix == "bias"; }

bool is_plain_weight(const std::vector<Piece>& pieces) {
  const auto weight = std::ranges::find_if_not(pieces, is_bias);
  return std::ranges::count_if(pieces, is_bias) + 1 == std::ssize(pieces) &&
         is_plain_float(weight->whole->dtype);
}

// `name` begins the names of the tensors that hold this projection of every expert.
std::optional<ModuleView> view_of_fused(const Expert& expert, const std::string& name,
                                        const Ledger& ledger, Fusing fusing) {
  const ModuleSpec& module = expert.module;
  ModuleView found = expert.within(name, {});
  for (const StoredTensor* tensor : ledger.with_prefix(name)) {
    const std::string_view rest = std::string_view(tensor->name).substr(name.size());
    found.pieces.push_back({tensor, suffix_of_fused(rest), *tensor});
  }
  const auto weight = std::ranges::find_if_not(found.pieces, is_bias);
  if (weight == found.pieces.end()) return std::nullopt;

  const bool is_plain = is_plain_weight(found.pieces);
  // MXFP4's blocks run along the inputs, whatever the order of the plain tensor.
  const bool is_transposed = module.is_transposed && weight->suffix != "weight_blocks";
  if (is_plain) {
    Shape shape = {module.num_experts, found.spec.rows, found.spec.cols};
    if (is_transposed) std::swap(shape[1], shape[2]);
    weight->whole->require_shape(shape);
  } else if (is_transposed && fusing != Fusing::kEachExpert) {
    weight->whole->fail(
        "is fused, transposed and quantized, which in this format leaves its scales along no axis "
        "that graft can rely on. Use a copy of the model whose experts are stored one by one.",
        Fault::kUnsupported);
  } else if (fusing == Fusing::kAllExperts) {
    found.stack = {expert.index, module.num_experts};
    return found;
  }
  for (Piece& piece : found.pieces) {
    narrow_to_expert(piece, expert);
    if (is_transposed && piece.view.shape.size() == 2) piece.columns = {0, piece.view.shape[1]};
  }
  if (expert.num_parts == 2 && !expert.is_interleaved() &&
      (is_plain || (fusing == Fusing::kEachProjection && was_joined(found)))) {
    narrow_to_part(found, expert);
  }
  return found;
}

std::optional<ModuleView> view_of_expert(const Expert& expert, const Ledger& ledger,
                                         Fusing fusing) {
  const ModuleSpec& module = expert.module;
  if (ledger.has_module(module.name)) return std::nullopt;
  // Tools that unfuse Gemma 4's experts add a level.
  for (const std::string& group :
       {expert.group, fmt::format("{}.moe.experts", parent_of(expert.group))}) {
    for (const std::string& name :
         {fmt::format("{}.{}.{}", group, expert.index, expert.projection),
          fmt::format("{}.{}.{}", group, expert.projection, expert.index),
          fmt::format("{}.{}.{}", group, expert.index, numbered_projection(expert.projection))}) {
      if (auto pieces = pieces_under(ledger, name); !pieces.empty()) {
        return ModuleView{{name, module.role, module.rows, module.cols}, 0, std::move(pieces)};
      }
    }
    // The second is Unsloth's.
    for (const std::string& pair :
         {fmt::format("{}.{}.{}", group, expert.index, expert.fused_name()),
          fmt::format("{}.{}s.{}", group, expert.fused_name(), expert.index)}) {
      if (auto pieces = pieces_under(ledger, pair); !pieces.empty()) {
        return expert.within(pair, std::move(pieces));
      }
    }
    const std::string all = fmt::format("{}.{}", group, expert.fused_name());
    if (auto fused = view_of_fused(expert, all, ledger, fusing)) return fused;
  }
  // Granite keeps its fused experts beside the router.
  const char* granite = expert.projection == "down_proj" ? "output_linear" : "input_linear";
  return view_of_fused(expert, fmt::format("{}.{}", parent_of(expert.group), granite), ledger,
                       fusing);
}

// Quantizers replace a Conv1D with a linear layer, so only a plain weight is transposed.
std::optional<ModuleView> view_of_conv1d(const ModuleSpec& module, const Ledger& ledger) {
  ModuleView found{module, 0, pieces_under(ledger, module.name)};
  if (!is_plain_weight(found.pieces)) return std::nullopt;
  Piece& weight = *std::ranges::find_if_not(found.pieces, is_bias);
  weight.whole->require_shape({module.cols, module.rows});
  weight.columns = {0, module.rows};
  return found;
}

std::optional<ModuleView> view_of_bare(const ModuleSpec& module, const Ledger& ledger) {
  const StoredTensor* tensor = ledger.find(module.name);
  if (tensor == nullptr) return std::nullopt;
  Piece piece{tensor, "weight", *tensor};
  if (module.is_transposed) {
    tensor->require_shape({module.cols, module.rows});
    piece.columns = {0, module.rows};
  } else if (tensor->num_elements() == product(module.rows, module.cols)) {
    piece.view.shape = {module.rows, module.cols};
  }
  return ModuleView{module, 0, {piece}};
}

std::optional<ModuleView> view_of_convolution(const ModuleSpec& module, const Ledger& ledger) {
  const StoredTensor* weight = ledger.find(module.name + ".weight");
  if (weight == nullptr || weight->shape.size() <= 2 || weight->shape[0] != module.rows ||
      weight->num_elements() != product(module.rows, module.cols)) {
    return std::nullopt;
  }
  ModuleView found{module, 0, pieces_under(ledger, module.name)};
  std::ranges::find(found.pieces, weight, &Piece::whole)->view.shape = {module.rows, module.cols};
  return found;
}

std::optional<ModuleView> view_of_arranged(const ModuleSpec& module, const Ledger& ledger) {
  const auto is_arranged = [](const StoredTensor* each) { return each->arrangement != nullptr; };
  if (std::ranges::none_of(ledger.with_prefix(module.name + "."), is_arranged)) return std::nullopt;
  return ModuleView{module, 0, pieces_under(ledger, module.name)};
}

}  // namespace

std::vector<StoredTensor> ModuleView::tensors() const {
  std::vector<StoredTensor> all;
  for (const Piece& piece : pieces) {
    const StoredTensor view = restored(piece.view);
    all.push_back(piece.columns ? transposed(view, *piece.columns) : view);
    all.back().name = fmt::format("{}.{}", spec.name, piece.suffix);
  }
  return all;
}

std::optional<ModuleView> find_module_view(const ModuleSpec& module, const Ledger& ledger,
                                           Fusing fusing) {
  std::optional<ModuleView> view = module.num_experts > 0
                                       ? view_of_expert(Expert(module), ledger, fusing)
                                   : module.is_bare       ? view_of_bare(module, ledger)
                                   : module.is_transposed ? view_of_conv1d(module, ledger)
                                                          : view_of_convolution(module, ledger);
  return view ? view : view_of_arranged(module, ledger);
}

}  // namespace graft
