// The part of ModuleTable that hands the declared matrices to the backend, and reports on them.

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <set>

#include "base/text.h"
#include "checkpoint/fingerprint.h"
#include "graft/errors.h"
#include "modules/module_table.h"
#include "pooling/plan.h"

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

// Releases whole files, because reading one tensor also maps neighbouring pages that were released.
void release_files(const Ledger& ledger) {
  std::set<const FileBytes*> files;
  for (const StoredTensor* tensor : ledger.with_prefix("")) files.insert(tensor->file.get());
  for (const FileBytes* file : files) file->release(file->bytes());
}

}  // namespace

void ModuleTable::load_matrix(Module& module) {
  const ReadWeight stored = read(module);
  const auto fill = [&](Module& each) {
    each.format = stored.format;
    if (each.kind == Module::Kind::kEmbedding) {
      each.table = &each == &module ? backend_.make_embedding_table(stored.weight)
                                    : backend_.make_tied_table(stored.weight, *module.weight);
    } else if (each.split) {
      each.weight = backend_.make_split_weight(stored.weight, *each.split, WeightUse::kLayer);
    } else {
      each.weight = backend_.make_weight(stored.weight, each.use);
    }
  };
  fill(module);
  if (module.tied_to != nullptr) fill(modules_[module.tied_to->id]);
  release(module);
}

void ModuleTable::mark_layers_for_prefill() {
  for (Module& module : modules_) {
    if (module.kind == Module::Kind::kLinear) module.use = WeightUse::kPrefillLayer;
  }
}

void ModuleTable::load_matrices(ThreadPool& pool, std::size_t budget_bytes) {
  auto watch = std::make_unique<FileWatch>(ledger_);
  fingerprint_ = fingerprint_of(ledger_);
  std::vector<Module*> matrices;
  for (Module& module : modules_) {
    const bool comes_with_head = head_ != nullptr && head_->tied_to == &module;
    if (module.is_matrix() && !comes_with_head) matrices.push_back(&module);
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
  for (ExpertLayer& layer : expert_layers_) {
    layer.bank = make_bank(layer, [](const Module& module) {
      return Projection{module.weight.get(), {.bias = module.bias.get()}};
    });
  }
  release_files(ledger_);
  watch_ = std::move(watch);
  require_unchanged();
}

std::size_t ModuleTable::size_bytes() const {
  std::size_t total = pooling_ ? pooling_->dense_bytes : 0;
  for (const Module& module : modules_) total += bytes_of(module);
  for (const ExpertLayer& layer : expert_layers_) {
    if (layer.bank) total += layer.bank->size_bytes();
  }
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
