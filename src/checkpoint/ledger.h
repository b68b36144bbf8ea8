#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/stored_tensor.h"

namespace graft {

// The tensors of a checkpoint or adapter, with a record of which were used. A load is valid only if
// every tensor was taken, or skipped for a stated reason. Safe to use from several threads. Every
// failure is a CheckpointError.
class Ledger {
 public:
  // Gives the name that a tensor would have in the files, for one that is missing.
  using NameInFiles = std::function<std::string(std::string_view name)>;

  // `source` names the folder or file in errors. Fails if two tensors share a name. `has_values` is
  // copied to every tensor; false means that only the headers may be read.
  Ledger(std::string source, std::vector<StoredTensor> tensors, bool has_values = true,
         NameInFiles name_in_files = nullptr);

  [[nodiscard]] const std::string& source() const { return source_; }

  // Lookups that do not mark a tensor as used. Tensors come sorted by name.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  [[nodiscard]] std::vector<const StoredTensor*> with_prefix(std::string_view prefix) const;
  // Whether any tensor is called "<name>.<more>".
  [[nodiscard]] bool has_module(const std::string& name) const;

  // Throws "tensor '<name>' is missing. <remedy>", with the name that the files would have.
  [[noreturn]] void fail_missing(std::string_view name, std::string_view remedy) const;

  // These record that the tensor is used. take() fails if it is missing.
  const StoredTensor& take(std::string_view name);
  const StoredTensor* take_if_present(std::string_view name);

  // Records that a tensor, if present, is not needed. `reason` completes "Skipped ... because".
  void skip(std::string_view name, std::string_view reason);

  // Fails, naming them, if any tensors were neither taken nor skipped.
  void require_all_used(std::string_view remedy) const;

  // The tensors that were skipped and not taken, by reason.
  [[nodiscard]] std::map<std::string, std::vector<const StoredTensor*>> skipped() const;
  // One sentence for each reason to skip.
  [[nodiscard]] std::vector<std::string> describe_skipped() const;

 private:
  struct Entry {
    StoredTensor tensor;
    bool is_taken = false;
    std::string skip_reason;
  };

  std::string source_;
  NameInFiles name_in_files_;
  std::map<std::string, Entry, std::less<>> entries_;
  mutable std::mutex mutex_;  // guards is_taken and skip_reason
};

}  // namespace graft
