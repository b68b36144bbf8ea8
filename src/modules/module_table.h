#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "base/digest.h"
#include "base/thread_pool.h"
#include "checkpoint/ledger.h"
#include "quant/weight_reader.h"

namespace graft {

// The parameters of one checkpoint module, in its logical shape.
struct Module {
  enum class Kind : std::uint8_t { kLinear, kEmbedding, kHead, kNorm };

  int id = 0;        // counts up from 0
  std::string name;  // as in the checkpoint
  Kind kind = Kind::kLinear;
  int rows = 0;  // outputs, or tokens
  int cols = 0;  // inputs, or the width of an embedding; 0 for a norm
  // For a head with no weight of its own, the embedding that it shares.
  const Module* tied_to = nullptr;
  // For a head, whether the config ties it to the embedding, be it stored or not.
  bool is_tied_in_config = false;
  std::string format;

  std::unique_ptr<Weight> weight;         // linear layers and heads
  std::unique_ptr<EmbeddingTable> table;  // embeddings
  std::unique_ptr<Vector> gain;           // norms
  std::unique_ptr<Vector> bias;           // null if there is none
};

// A place where a quantizer can rescale channels and leave the model's function as it was: it
// divides the outputs of `source` by s, and multiplies the input columns of each target by s.
struct Fold {
  const Module* source = nullptr;
  // The first must be the source of no fold, since s is fitted on its columns.
  std::vector<const Module*> targets;
  // Where the targets read each head of the source several times in a row, the size of a head.
  int head_dim = 1;

  // The output of the source that a target's column reads.
  [[nodiscard]] int channel_of(int col) const {
    const int repeats = targets.front()->cols / source->rows;
    return col / head_dim / repeats * head_dim + col % head_dim;
  }
};

// Every module of a model. Layers declare what they need, which fills the small parameters at once;
// load_matrices() then fills the rest. After that the table is constant. Every failure is a
// CheckpointError unless it says otherwise.
class ModuleTable {
 public:
  // All three must outlive the table.
  ModuleTable(Ledger& ledger, const WeightReader& reader, const Backend& backend);

  const Module& add_linear(const std::string& name, int rows, int cols, bool has_bias);
  const Module& add_norm(const std::string& name, int size);
  const Module& add_embedding(const std::string& name, int num_tokens, int width);
  // A stored head is always used. With none stored, `may_tie` shares the embedding.
  const Module& add_head(const std::string& name, const Module& embedding, bool may_tie);
  void add_fold(Fold fold) { folds_.push_back(std::move(fold)); }

  // Throws OptionError as soon as the weights outgrow `budget_bytes`.
  void load_matrices(ThreadPool& pool, std::size_t budget_bytes);

  [[nodiscard]] const std::deque<Module>& all() const { return modules_; }
  [[nodiscard]] const std::vector<Fold>& folds() const { return folds_; }
  [[nodiscard]] const Module* find(std::string_view name) const;
  [[nodiscard]] std::size_t size_bytes() const;
  // A sentence for each format in use.
  [[nodiscard]] std::vector<std::string> describe_formats() const;

  // A matrix module's weight as the checkpoint defines it, read again.
  [[nodiscard]] ReadWeight read(const Module& module) const;
  // Stops the module's tensors from counting as this process's memory, after a read().
  void release(const Module& module) const;
  // As read(), for a norm's "weight" or a module's "bias". Empty if the module has none.
  [[nodiscard]] std::vector<float> read_vector(const Module& module, const char* parameter) const;

  // Names the checkpoint in any process, from a sample of each tensor. Set by load_matrices().
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }

  // Differs from that of every other table.
  [[nodiscard]] const Digest& identity() const { return identity_; }

  [[nodiscard]] Ledger& ledger() const { return ledger_; }
  [[nodiscard]] const WeightReader& reader() const { return reader_; }
  [[nodiscard]] const Backend& backend() const { return backend_; }

 private:
  Module& add(const std::string& name, Module::Kind kind, int rows, int cols);
  [[nodiscard]] bool is_stored(const std::string& name) const;
  std::unique_ptr<Vector> take_vector(const std::string& name, int size);
  void skip_if_zero(const std::string& bias_name);
  void load_matrix(Module& module) const;

  Ledger& ledger_;
  const WeightReader& reader_;
  const Backend& backend_;
  std::deque<Module> modules_;
  std::map<std::string, const Module*, std::less<>> by_name_;
  std::vector<Fold> folds_;
  std::string fingerprint_;
  Digest identity_ = Digest::random();
};

// A module's name without the leading "model." and "language_model.", which depend on the class
// that held the decoder.
std::string_view without_wrappers(std::string_view name);

// A place in the checkpoint's tree of names.
struct WeightScope {
  ModuleTable* table;
  std::string name;

  WeightScope operator/(const std::string& child) const {
    return {table, name.empty() ? child : name + "." + child};
  }
  WeightScope operator/(int index) const { return *this / std::to_string(index); }
};

}  // namespace graft
