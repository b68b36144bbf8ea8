#include "checkpoint/ledger.h"

#include <fmt/format.h>

#include "base/text.h"
#include "graft/errors.h"

namespace graft {
namespace {

std::string and_others(std::size_t count) {
  return count > 1 ? fmt::format(" (and {} more)", count - 1) : "";
}

}  // namespace

Ledger::Ledger(std::string source, std::vector<StoredTensor> tensors, bool has_values,
               NameInFiles name_in_files)
    : source_(std::move(source)), name_in_files_(std::move(name_in_files)) {
  for (StoredTensor& tensor : tensors) {
    if (const StoredTensor* twin = find(tensor.name)) {
      tensor.fail(fmt::format("is also in {}. Remove the file that does not belong to this model.",
                              twin->file->name()),
                  Fault::kExtraTensor);
    }
    Entry& entry = entries_[tensor.name];
    entry.tensor = std::move(tensor);
    entry.tensor.has_values = has_values;
  }
}

const StoredTensor* Ledger::find(std::string_view name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second.tensor;
}

std::vector<const StoredTensor*> Ledger::with_prefix(std::string_view prefix) const {
  std::vector<const StoredTensor*> tensors;
  for (auto entry = entries_.lower_bound(prefix);
       entry != entries_.end() && entry->first.starts_with(prefix); ++entry) {
    tensors.push_back(&entry->second.tensor);
  }
  return tensors;
}

bool Ledger::has_module(const std::string& name) const {
  const std::string prefix = name + ".";
  const auto entry = entries_.lower_bound(prefix);
  return entry != entries_.end() && entry->first.starts_with(prefix);
}

const StoredTensor& Ledger::take(std::string_view name) {
  if (const StoredTensor* tensor = take_if_present(name)) return *tensor;
  fail_missing(name,
               "Check that every file is there and that the config belongs to these weights.");
}

void Ledger::fail_missing(std::string_view name, std::string_view remedy) const {
  const std::string stored = name_in_files_ ? name_in_files_(name) : std::string(name);
  throw CheckpointError(
      Fault::kMissingTensor, stored,
      fmt::format("{}: tensor '{}' is missing. {}", source_, printable(stored), remedy));
}

const StoredTensor* Ledger::take_if_present(std::string_view name) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return nullptr;
  const std::lock_guard lock(mutex_);
  found->second.is_taken = true;
  return &found->second.tensor;
}

void Ledger::skip(std::string_view name, std::string_view reason) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return;
  const std::lock_guard lock(mutex_);
  found->second.skip_reason = reason;
}

void Ledger::require_all_used(std::string_view remedy) const {
  const std::lock_guard lock(mutex_);
  std::vector<const StoredTensor*> unused;
  for (const auto& [name, entry] : entries_) {
    if (!entry.is_taken && entry.skip_reason.empty()) unused.push_back(&entry.tensor);
  }
  if (unused.empty()) return;
  unused.front()->fail(
      fmt::format("matches no module or parameter of the model{}, and ignoring it could change the "
                  "answers. {}",
                  and_others(unused.size()), remedy),
      Fault::kExtraTensor);
}

std::map<std::string, std::vector<const StoredTensor*>> Ledger::skipped() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, std::vector<const StoredTensor*>> by_reason;
  for (const auto& [name, entry] : entries_) {
    if (!entry.is_taken && !entry.skip_reason.empty()) {
      by_reason[entry.skip_reason].push_back(&entry.tensor);
    }
  }
  return by_reason;
}

std::vector<std::string> Ledger::describe_skipped() const {
  std::vector<std::string> lines;
  for (const auto& [reason, tensors] : skipped()) {
    lines.push_back(fmt::format("Skipped '{}'{} because {}.",
                                printable(tensors.front()->stored_name()),
                                and_others(tensors.size()), reason));
  }
  return lines;
}

}  // namespace graft
