#include "modules/module_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "checkpoint/module_names.h"
#include "graft/errors.h"

namespace graft {
namespace {

ModuleSpec::Role role_of(const Module& module) {
  if (module.kind == Module::Kind::kEmbedding) return ModuleSpec::Role::kEmbedding;
  return module.kind == Module::Kind::kHead ? ModuleSpec::Role::kHead : ModuleSpec::Role::kLinear;
}

int num_elements(const Shape& shape) {
  return static_cast<int>(
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>()));
}

std::vector<float> floats_of(const StoredTensor& tensor, bool adds_one) {
  std::vector<float> values = tensor.to_floats();
  if (adds_one) std::ranges::for_each(values, [](float& value) { value += 1; });
  return values;
}

// The entry for `name`, or else for the nearest module that holds it.
template <class Trees>
auto find_enclosing(const Trees& trees, std::string_view name) {
  while (!name.empty() && !trees.contains(name)) name = parent_of(name);
  return trees.find(name);
}

// torch.save stores a tied head as a second name for the embeddings' tensors.
bool skip_if_alias(Ledger& ledger, const std::string& head, const std::string& embedding) {
  const auto bytes_of = [](const StoredTensor* tensor) {
    return std::pair(tensor->bytes.data(), tensor->bytes.size());
  };
  const std::vector<const StoredTensor*> tensors = ledger.with_prefix(head + ".weight");
  if (tensors.empty() || !std::ranges::equal(tensors, ledger.with_prefix(embedding + ".weight"), {},
                                             bytes_of, bytes_of)) {
    return false;
  }
  for (const StoredTensor* tensor : tensors) ledger.skip(tensor->name, "it is the embeddings");
  return true;
}

}  // namespace

ModuleTable::ModuleTable(Ledger& ledger, const WeightReader& reader, const Backend& backend,
                         const Digest& identity)
    : ledger_(ledger), reader_(reader), backend_(backend), identity_(identity) {}

Module& ModuleTable::add(const std::string& name, Module::Kind kind, int rows, int cols) {
  Module& module = modules_.emplace_back();
  if (!by_name_.emplace(common_name(name), &module).second) {
    throw std::logic_error("a model declares " + name + " twice");
  }
  module.id = static_cast<int>(modules_.size()) - 1;
  module.name = name;
  module.kind = kind;
  module.rows = rows;
  module.cols = cols;
  return module;
}

Module& ModuleTable::add_absent(const std::string& name, Module::Kind kind, int rows, int cols) {
  const int id = -1 - static_cast<int>(absent_.size());
  return absent_.emplace_back(
      Module{.id = id, .name = name, .kind = kind, .rows = rows, .cols = cols});
}

Module& ModuleTable::add_bare(const std::string& name, Module::Kind kind, int rows, int cols,
                              const Shape& shape) {
  ledger_.take(name).require_shape(shape);
  Module& module = add(name, kind, rows, cols);
  module.is_bare = true;
  module.shape = shape;
  return module;
}

std::unique_ptr<Vector> ModuleTable::take_vector(const std::string& name, const Shape& shape,
                                                 bool adds_one) {
  const StoredTensor& tensor = ledger_.take(name);
  tensor.require_shape(shape);
  tensor.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
  return backend_.make_vector(floats_of(tensor, adds_one));
}

// AutoGPTQ wrote a bias for every layer, whether the model has one or not.
void ModuleTable::skip_if_zero(const std::string& bias_name) {
  const StoredTensor* bias = ledger_.find(bias_name);
  if (bias != nullptr && std::ranges::all_of(bias->to_floats(), [](float v) { return v == 0; })) {
    ledger_.skip(bias_name, "the model has no such bias, and it is all zeros");
  }
}

const Module& ModuleTable::add_linear(const std::string& name, int rows, int cols, bool has_bias) {
  Module& module = add(name, Module::Kind::kLinear, rows, cols);
  const StoredTensor* weight = ledger_.find(name + ".weight");
  if (weight != nullptr && weight->shape.size() > 2) module.shape = weight->shape;
  if (has_bias) {
    module.bias = take_vector(name + ".bias", {rows});
  } else {
    skip_if_zero(name + ".bias");
  }
  return module;
}

const Module& ModuleTable::add_conv1d(const std::string& name, int rows, int cols) {
  Module& module = add(name, Module::Kind::kLinear, rows, cols);
  module.is_transposed = true;
  module.bias = take_vector(name + ".bias", {rows});
  return module;
}

const Module& ModuleTable::add_split_linear(const std::string& name, const LatentShape& shape,
                                            int cols) {
  Module& module = modules_[add_linear(name, shape.num_heads * shape.head_rows(), cols, false).id];
  module.split = shape;
  return module;
}

const Module& ModuleTable::add_norm(const std::string& name, int size, NormForm form) {
  Module& module = add(name, Module::Kind::kNorm, size, 0);
  module.adds_one = form.adds_one;
  module.gain = take_vector(name + ".weight", {size}, form.adds_one);
  if (form.has_bias) module.bias = take_vector(name + ".bias", {size});
  return module;
}

const Module& ModuleTable::add_untrained_norm(const std::string& name, int size, bool has_bias) {
  Module& module = add(name, Module::Kind::kNorm, size, 0);
  module.gain = backend_.make_vector(std::vector(size, 1.0F));
  if (has_bias) module.bias = backend_.make_vector(std::vector(size, 0.0F));
  return module;
}

const Module& ModuleTable::add_embedding(const std::string& name, int num_tokens, int width,
                                         bool is_normalized) {
  Module& module = add(name, Module::Kind::kEmbedding, num_tokens, width);
  module.is_normalized = is_normalized;
  return module;
}

const Module& ModuleTable::add_position_embedding(const std::string& name, int num_positions,
                                                  int width) {
  Module& module = add(name, Module::Kind::kEmbedding, num_positions, width);
  module.is_positional = true;
  return module;
}

const Module& ModuleTable::add_head(const std::string& name, const Module& embedding, bool may_tie,
                                    WeightUse use) {
  Module& module = add(name, Module::Kind::kHead, embedding.rows, embedding.cols);
  module.use = use;
  head_ = &module;
  token_embedding_ = &embedding;
  module.is_tied_in_config = may_tie;
  skip_if_zero(name + ".bias");
  const bool is_alias = may_tie && skip_if_alias(ledger_, name, embedding.name);
  if (ledger_.has_module(name) && !is_alias) return module;
  if (!may_tie) {
    throw CheckpointError(
        Fault::kMissingTensor, name + ".weight",
        fmt::format(
            "{}: tensor '{}.weight' is missing, and config.json does not tie the head to the "
            "embeddings. If the model shares them, set \"tie_word_embeddings\": true; otherwise "
            "download it again.",
            ledger_.source(), name));
  }
  module.tied_to = &embedding;
  return module;
}

void ModuleTable::omit_head(const Module& embedding) {
  head_ = &add_absent("lm_head", Module::Kind::kHead, embedding.rows, embedding.cols);
  token_embedding_ = &embedding;
}

const Module& ModuleTable::add_classifier_layer(const std::string& name, int rows, int cols,
                                                bool has_bias, bool has_labels) {
  // RoBERTa's "classifier" is a layer in one kind of head, and holds the layers of the other.
  const bool is_stored = std::ranges::any_of(
      ledger_.with_prefix(name + "."),
      [&](const StoredTensor* tensor) { return parent_of(tensor->name) == name; });
  Module* module = nullptr;
  if (is_stored) {
    const bool takes_bias = has_bias || (has_labels && ledger_.find(name + ".bias") != nullptr);
    module = &modules_[add_linear(name, rows, cols, takes_bias).id];
    keep_dense(name);
  } else {
    module = &add_absent(name, Module::Kind::kLinear, rows, cols);
    by_name_.emplace(common_name(name), module);
  }
  module->has_labels = has_labels;
  return *module;
}

const Module& ModuleTable::add_parameter(const std::string& name, const Shape& shape) {
  Module& module = add_bare(name, Module::Kind::kParameter, num_elements(shape), 0, shape);
  module.gain = take_vector(name, shape);
  return module;
}

const Module& ModuleTable::add_table(const std::string& name, const Shape& shape) {
  const int rows = num_elements({shape.begin(), shape.end() - 1});
  return add_bare(name, Module::Kind::kEmbedding, rows, static_cast<int>(shape.back()), shape);
}

const Module& ModuleTable::add_transposed(const std::string& name, int rows, int cols) {
  Module& module = add_bare(name, Module::Kind::kLinear, rows, cols, {cols, rows});
  module.is_transposed = true;
  return module;
}

const ExpertLayer& ModuleTable::add_experts(const std::string& name, const ExpertsForm& form) {
  ExpertLayer& layer = expert_layers_.emplace_back();
  layer.id = static_cast<int>(expert_layers_.size()) - 1;
  layer.form = form;
  experts_by_name_[common_name(name)] = &layer;
  for (int index = 0; index < form.num_experts; ++index) {
    const auto add_projection = [&](std::string_view projection, int rows, int cols) {
      Module& module =
          add(fmt::format("{}.{}.{}", name, index, projection), Module::Kind::kLinear, rows, cols);
      module.num_experts = form.num_experts;
      module.gate_up = form.gate_up;
      module.is_transposed = form.order != FusedOrder::kOutputsFirst;
      if (form.has_bias) {
        module.bias = backend_.make_vector(reader_.read_expert_bias(spec_of(module)));
      } else {
        skip_if_zero(module.name + ".bias");
        skip_if_zero(fmt::format("{}.{}.{}.bias", name, index, numbered_projection(projection)));
      }
      return &module;
    };
    const bool is_gated = form.gate_up != GateUp::kNoGate;
    const int width = form.intermediate_size;
    layer.experts.push_back(
        {add_projection(is_gated ? "gate_proj" : "up_proj", width, form.hidden_size),
         is_gated ? add_projection("up_proj", width, form.hidden_size) : nullptr,
         add_projection("down_proj", form.hidden_size, width)});
  }
  return layer;
}

void ModuleTable::add_fold(Fold fold) {
  modules_[fold.source->id].first_folded_row = fold.first_row;
  folds_.push_back(std::move(fold));
}

std::unique_ptr<ExpertBank> ModuleTable::make_bank(
    const ExpertLayer& layer, const std::function<Projection(const Module&)>& project) const {
  std::vector<Expert> experts;
  experts.reserve(layer.experts.size());
  for (const auto& [gate, up, down] : layer.experts) {
    experts.push_back(
        {project(*gate), up != nullptr ? project(*up) : Projection(), project(*down)});
  }
  return backend_.make_expert_bank(std::move(experts));
}

void ModuleTable::skip_tree(const std::string& prefix, const std::string& reason) {
  skipped_trees_[common_name(prefix)] = reason;
  for (const std::string& name : spellings_of(prefix)) {
    ledger_.skip(name, reason);
    for (const StoredTensor* tensor : ledger_.with_prefix(name + ".")) {
      ledger_.skip(tensor->name, reason);
    }
  }
}

ModuleSpec ModuleTable::spec_of(const Module& module) const {
  if (module.tied_to != nullptr) return spec_of(*module.tied_to);
  return {.name = module.name,
          .role = role_of(module),
          .rows = module.rows,
          .cols = module.cols,
          .is_bare = module.is_bare,
          .num_experts = module.num_experts,
          .gate_up = module.gate_up,
          .is_transposed = module.is_transposed,
          // No tool quantizes a convolution or a bare matrix.
          .stays_dense = !module.shape.empty() ||
                         find_enclosing(dense_trees_, module.name) != dense_trees_.end()};
}

void ModuleTable::require_unchanged() const {
  if (watch_) watch_->require_unchanged();
}

ReadWeight ModuleTable::read(const Module& module) const {
  require_unchanged();
  return reader_.read(spec_of(module));
}

void ModuleTable::release(const Module& module) const {
  reader_.release(spec_of(module));
  require_unchanged();  // so that a write during the reading shows too
}

std::vector<float> ModuleTable::read_vector(const Module& module, const char* parameter) const {
  require_unchanged();
  const bool is_weight = std::string_view(parameter) == "weight";
  if (module.num_experts > 0 && module.bias) return reader_.read_expert_bias(spec_of(module));
  const StoredTensor* tensor = ledger_.find(
      module.is_bare && is_weight ? module.name : fmt::format("{}.{}", module.name, parameter));
  return tensor == nullptr ? std::vector<float>()
                           : floats_of(*tensor, is_weight && module.adds_one);
}

const Module* ModuleTable::find(std::string_view name) const {
  const auto found = by_name_.find(common_name(name));
  return found == by_name_.end() ? nullptr : found->second;
}

const ExpertLayer* ModuleTable::find_experts(std::string_view name) const {
  const auto found = experts_by_name_.find(common_name(name));
  return found == experts_by_name_.end() ? nullptr : found->second;
}

const std::string* ModuleTable::reason_to_skip(std::string_view name) const {
  const auto found = find_enclosing(skipped_trees_, common_name(name));
  return found == skipped_trees_.end() ? nullptr : &found->second;
}

WeightScope WeightScope::first_of(std::initializer_list<const char*> children) const {
  for (const char* child : children) {
    if (table->ledger().has_module((*this / child).name)) return *this / child;
  }
  return *this / *children.begin();
}

}  // namespace graft
