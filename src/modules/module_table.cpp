#include "modules/module_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "base/text.h"
#include "graft/errors.h"

namespace graft {
namespace {

std::size_t bytes_of(const Module& module) {
  std::size_t total = 0;
  for (const Resource* part : std::initializer_list<const Resource*>{
           module.weight.get(), module.table.get(), module.gain.get(), module.bias.get()}) {
    if (part != nullptr) total += part->size_bytes();
  }
  return total;
}

ModuleSpec::Role role_of(const Module& module) {
  if (module.kind == Module::Kind::kEmbedding) return ModuleSpec::Role::kEmbedding;
  return module.kind == Module::Kind::kHead ? ModuleSpec::Role::kHead : ModuleSpec::Role::kLinear;
}

std::string fingerprint_of(const Ledger& ledger) {
  constexpr std::size_t kSampleBytes = 4096;
  Digest digest;
  for (const StoredTensor* tensor : ledger.with_prefix("")) {
    digest = digest.with_text(tensor->name)
                 .with_value(tensor->dtype)
                 .with_bytes(std::as_bytes(std::span(tensor->shape)))
                 .with_bytes(tensor->bytes.first(std::min(kSampleBytes, tensor->bytes.size())));
    tensor->release();
  }
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
}

}  // namespace

std::string_view without_wrappers(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) {
    name.remove_prefix(name.find('.') + 1);
  }
  return name;
}

ModuleTable::ModuleTable(Ledger& ledger, const WeightReader& reader, const Backend& backend)
    : ledger_(ledger), reader_(reader), backend_(backend) {}

Module& ModuleTable::add(const std::string& name, Module::Kind kind, int rows, int cols) {
  if (by_name_.contains(name)) throw std::logic_error("a model declares " + name + " twice");
  Module& module = modules_.emplace_back();
  module.id = static_cast<int>(modules_.size()) - 1;
  module.name = name;
  module.kind = kind;
  module.rows = rows;
  module.cols = cols;
  by_name_[name] = &module;
  return module;
}

bool ModuleTable::is_stored(const std::string& name) const {
  return !ledger_.with_prefix(name + ".").empty();
}

std::unique_ptr<Vector> ModuleTable::take_vector(const std::string& name, int size) {
  const StoredTensor& tensor = ledger_.take(name);
  tensor.require_shape({size});
  tensor.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
  return backend_.make_vector(tensor.to_floats());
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
  if (has_bias) {
    module.bias = take_vector(name + ".bias", rows);
  } else {
    skip_if_zero(name + ".bias");
  }
  return module;
}

const Module& ModuleTable::add_norm(const std::string& name, int size) {
  Module& module = add(name, Module::Kind::kNorm, size, 0);
  module.gain = take_vector(name + ".weight", size);
  return module;
}

const Module& ModuleTable::add_embedding(const std::string& name, int num_tokens, int width) {
  return add(name, Module::Kind::kEmbedding, num_tokens, width);
}

const Module& ModuleTable::add_head(const std::string& name, const Module& embedding,
                                    bool may_tie) {
  Module& module = add(name, Module::Kind::kHead, embedding.rows, embedding.cols);
  module.is_tied_in_config = may_tie;
  skip_if_zero(name + ".bias");
  if (is_stored(name)) return module;
  if (!may_tie) {
    throw CheckpointError(fmt::format(
        "{}: tensor '{}.weight' is missing, and config.json does not tie the head to the "
        "embeddings. If the model shares them, set \"tie_word_embeddings\": true; otherwise "
        "download it again.",
        ledger_.source(), name));
  }
  module.tied_to = &embedding;
  return module;
}

ReadWeight ModuleTable::read(const Module& module) const {
  const Module& source = module.tied_to != nullptr ? *module.tied_to : module;
  return reader_.read({source.name, role_of(source), source.rows, source.cols});
}

void ModuleTable::release(const Module& module) const {
  const Module& source = module.tied_to != nullptr ? *module.tied_to : module;
  for (const StoredTensor* tensor : ledger_.with_prefix(source.name + ".")) tensor->release();
}

std::vector<float> ModuleTable::read_vector(const Module& module, const char* parameter) const {
  const StoredTensor* tensor = ledger_.find(fmt::format("{}.{}", module.name, parameter));
  return tensor == nullptr ? std::vector<float>() : tensor->to_floats();
}

void ModuleTable::load_matrix(Module& module) const {
  ReadWeight stored = read(module);
  module.format = std::move(stored.format);
  if (module.kind == Module::Kind::kEmbedding) {
    module.table = backend_.make_embedding_table(stored.weight);
  } else {
    const bool is_head = module.kind == Module::Kind::kHead;
    module.weight =
        backend_.make_weight(stored.weight, is_head ? WeightUse::kHead : WeightUse::kLayer);
  }
  release(module);
}

void ModuleTable::load_matrices(ThreadPool& pool, std::size_t budget_bytes) {
  fingerprint_ = fingerprint_of(ledger_);
  std::vector<Module*> matrices;
  for (Module& module : modules_) {
    if (module.kind != Module::Kind::kNorm) matrices.push_back(&module);
  }
  // The head takes far the longest, so it starts first.
  std::stable_partition(matrices.begin(), matrices.end(),
                        [](const Module* m) { return m->kind == Module::Kind::kHead; });
  std::atomic<std::size_t> total_bytes = 0;
  pool.run(static_cast<int>(matrices.size()), [&](int index, int /*thread*/) {
    load_matrix(*matrices[index]);
    if (const std::size_t total = total_bytes += bytes_of(*matrices[index]); total > budget_bytes) {
      throw OptionError(fmt::format(
          "{}: the weights take {} after {} of {} matrices, but this process has only {} of memory "
          "free. Give it more memory, or use a more strongly quantized model or --quantization.",
          ledger_.source(), format_bytes(total), index + 1, matrices.size(),
          format_bytes(budget_bytes)));
    }
  });
}

const Module* ModuleTable::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

std::size_t ModuleTable::size_bytes() const {
  std::size_t total = 0;
  for (const Module& module : modules_) total += bytes_of(module);
  return total;
}

std::vector<std::string> ModuleTable::describe_formats() const {
  std::map<std::string, std::vector<const Module*>> by_format;
  for (const Module& module : modules_) {
    if (!module.format.empty()) by_format[module.format].push_back(&module);
  }
  std::vector<std::string> lines;
  lines.reserve(by_format.size());
  for (const auto& [format, modules] : by_format) {
    lines.push_back(fmt::format("{}: {} of the matrices, such as '{}'.", format, modules.size(),
                                modules.front()->name));
  }
  return lines;
}

}  // namespace graft
