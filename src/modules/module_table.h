#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backend/backend.h"
#include "base/digest.h"
#include "base/thread_pool.h"
#include "checkpoint/file_watch.h"
#include "checkpoint/ledger.h"
#include "quant/weight_reader.h"

namespace graft {

struct PoolingPlan;

// How a norm's parameters are stored.
struct NormForm {
  bool adds_one = false;  // it multiplies by 1 + weight
  bool has_bias = false;
};

// The order of the axes of a tensor that fuses a layer's experts, after the first.
enum class FusedOrder : std::uint8_t {
  kOutputsFirst,
  kInputsFirst,
  kDeclaredInputsFirst,  // and transformers tells PEFT so, which changes how PEFT lays out a LoRA
};

// The shape of a layer's experts, and how a checkpoint may fuse them.
struct ExpertsForm {
  int num_experts = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  GateUp gate_up = GateUp::kHalves;
  FusedOrder order = FusedOrder::kOutputsFirst;
  bool has_bias = false;
};

// The parameters of one checkpoint module, in its logical shape.
struct Module {
  enum class Kind : std::uint8_t { kLinear, kEmbedding, kHead, kNorm, kParameter };

  int id = 0;        // counts up from 0, or down from -1 if is_absent()
  std::string name;  // as in the checkpoint
  Kind kind = Kind::kLinear;
  int rows = 0;  // outputs, tokens, or the size of a norm or parameter
  int cols = 0;  // inputs, or the width of an embedding; 0 for a norm or parameter
  // For a head with no weight of its own, the embedding that it shares.
  const Module* tied_to = nullptr;
  // For a head, whether the config ties it to the embedding, be it stored or not.
  bool is_tied_in_config = false;
  WeightUse use = WeightUse::kLayer;  // of its matrix, and of one that an adapter puts in its place
  bool adds_one = false;              // as in NormForm
  // For an embedding: whether positions index it, and whether its rows are normalized after lookup.
  bool is_positional = false;
  bool is_normalized = false;
  // These four are as in ModuleSpec.
  bool is_bare = false;
  bool is_transposed = false;
  int num_experts = 0;
  GateUp gate_up = GateUp::kHalves;
  Shape shape;  // of a bare tensor or a convolution's weight, as stored; otherwise empty
  std::string format;
  // Set for latent attention's up-projection, whose weights and LoRA factors are split by head.
  std::optional<LatentShape> split;
  // If positive, the module is fused, and a fold rescales its outputs from this one on.
  int first_folded_row = 0;
  bool has_labels = false;  // it is the last layer of a classification head

  // Whether the checkpoint lacks it, so that it has parameters only where an adapter brings them.
  [[nodiscard]] bool is_absent() const { return id < 0; }
  [[nodiscard]] bool is_matrix() const { return cols > 0; }
  [[nodiscard]] bool is_conv1d() const { return is_transposed && !is_bare && num_experts == 0; }

  std::unique_ptr<Weight> weight;         // linear layers and heads
  std::unique_ptr<EmbeddingTable> table;  // embeddings
  std::unique_ptr<Vector> gain;           // norms (with the 1 added) and parameters
  std::unique_ptr<Vector> bias;           // null if there is none
};

// As in Expert: with no gating, `gate` is the one that checkpoints call up_proj, and `up` is null.
struct ExpertModules {
  const Module* gate = nullptr;
  const Module* up = nullptr;
  const Module* down = nullptr;
};

// The routed experts of one layer.
struct ExpertLayer {
  int id = 0;  // counts up from 0
  ExpertsForm form;
  std::vector<ExpertModules> experts;
  std::unique_ptr<ExpertBank> bank;  // the model's own, once its matrices are loaded
};

// A place where a quantizer can rescale channels and leave the model's function as it was: it
// divides the outputs of `source` by s, and multiplies the input columns of each target by s.
struct Fold {
  const Module* source = nullptr;
  // s is fitted on the columns of the first target. That target must therefore not be the source of
  // another fold, nor a router, which some quantizers forget to rescale.
  std::vector<const Module*> targets;
  // The head size, if the targets read each head of the source several times in a row, as in GQA.
  int head_dim = 1;
  // The first of the source's outputs that are rescaled, as v is the last part of a qkv_proj.
  int first_row = 0;

  [[nodiscard]] int num_channels() const { return source->rows - first_row; }
  // The channel that a target's column reads.
  [[nodiscard]] int channel_of(int col) const {
    const int repeats = targets.front()->cols / num_channels();
    return col / head_dim / repeats * head_dim + col % head_dim;
  }
};

// Every module of a model. Layers declare what they need, which fills the small parameters at once;
// load_matrices() then fills the rest. After that the table is constant. Every failure is a
// CheckpointError unless it says otherwise.
class ModuleTable {
 public:
  // All three must outlive the table.
  ModuleTable(Ledger& ledger, const WeightReader& reader, const Backend& backend,
              const Digest& identity = Digest::random());

  // The weight may be a convolution's, [rows, ...], whose other axes multiply to `cols`.
  const Module& add_linear(const std::string& name, int rows, int cols, bool has_bias);
  // transformers' Conv1D: a linear layer with a bias, whose unquantized weight is [cols, rows].
  const Module& add_conv1d(const std::string& name, int rows, int cols);
  // Latent attention's up-projection. It has no bias, and only Backend::latent_attention runs it.
  const Module& add_split_linear(const std::string& name, const LatentShape& shape, int cols);
  const Module& add_norm(const std::string& name, int size, NormForm form = {});
  // A norm that the checkpoint lacks, as training starts it: with weights of 1 and biases of 0.
  const Module& add_untrained_norm(const std::string& name, int size, bool has_bias);
  const Module& add_embedding(const std::string& name, int num_tokens, int width,
                              bool is_normalized = false);
  const Module& add_position_embedding(const std::string& name, int num_positions, int width);
  // A stored head is always used. With none stored, `may_tie` shares the embedding.
  const Module& add_head(const std::string& name, const Module& embedding, bool may_tie,
                         WeightUse use);
  // In place of add_head(), for a model that gives no logits. head() is then absent.
  void omit_head(const Module& embedding);
  // A linear layer of a classification head, which is absent if the checkpoint lacks it. It is
  // exempt from load-time quantization. One that `has_labels` takes any bias that is stored.
  const Module& add_classifier_layer(const std::string& name, int rows, int cols, bool has_bias,
                                     bool has_labels);

  // These three take a tensor by its full name, with no ".weight" added. A parameter is small, must
  // be finite, and is flattened into Module::gain. A table's last axis is its row width. A
  // transposed matrix is stored [cols, rows].
  const Module& add_parameter(const std::string& name, const Shape& shape);
  const Module& add_table(const std::string& name, const Shape& shape);
  const Module& add_transposed(const std::string& name, int rows, int cols);

  // Linear modules "<name>.<index>.{gate,up,down}_proj", however they are stored.
  const ExpertLayer& add_experts(const std::string& name, const ExpertsForm& form);

  // Ignores the tensors at and under `prefix`, in the checkpoint and in adapters, under any of the
  // prefix's spellings_of(). `reason` is a clause that completes "skipped because ...".
  void skip_tree(const std::string& prefix, const std::string& reason);
  // Exempts the modules at and under `prefix` from load-time quantization.
  void keep_dense(const std::string& prefix) { dense_trees_.insert(prefix); }

  void add_fold(Fold fold);
  void set_pooling(std::shared_ptr<const PoolingPlan> plan) { pooling_ = std::move(plan); }

  // Gives the linear layers declared so far WeightUse::kPrefillLayer.
  void mark_layers_for_prefill();

  // Throws OptionError as soon as the weights outgrow `budget_bytes`.
  void load_matrices(ThreadPool& pool, std::size_t budget_bytes);

  // Without those that are absent.
  [[nodiscard]] const std::deque<Module>& all() const { return modules_; }
  [[nodiscard]] const std::deque<ExpertLayer>& expert_layers() const { return expert_layers_; }
  [[nodiscard]] const std::vector<Fold>& folds() const { return folds_; }
  // These three accept any of a name's spellings_of(), and return null if there is no match.
  [[nodiscard]] const Module* find(std::string_view name) const;
  [[nodiscard]] const ExpertLayer* find_experts(std::string_view name) const;
  [[nodiscard]] const std::string* reason_to_skip(std::string_view name) const;
  // Once add_head() or omit_head() has been called: the head, and the embedding that it was given.
  [[nodiscard]] const Module& head() const { return *head_; }
  [[nodiscard]] const Module& token_embedding() const { return *token_embedding_; }
  // Once set_pooling() has been called: what the model can do with no adapter.
  [[nodiscard]] const std::shared_ptr<const PoolingPlan>& pooling() const { return pooling_; }
  [[nodiscard]] std::size_t size_bytes() const;
  // A sentence for each format in use.
  [[nodiscard]] std::vector<std::string> describe_formats() const;

  // The layer's experts, with each of their modules as `project` gives it.
  [[nodiscard]] std::unique_ptr<ExpertBank> make_bank(
      const ExpertLayer& layer, const std::function<Projection(const Module&)>& project) const;

  [[nodiscard]] ModuleSpec spec_of(const Module& module) const;
  // A matrix module's weight as the checkpoint defines it, read again.
  [[nodiscard]] ReadWeight read(const Module& module) const;
  // Drops the module's mapped pages from this process's resident memory, after a read().
  void release(const Module& module) const;
  // As read(), for a "bias" or for the "weight" of a norm or parameter, which is its gain. Empty if
  // the module has none.
  [[nodiscard]] std::vector<float> read_vector(const Module& module, const char* parameter) const;

  // A hash of a sample of each tensor, which is the same in every process. Set by load_matrices().
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }
  // Throws CheckpointError if a file has been rewritten since the load. Reading a module calls it.
  void require_unchanged() const;

  // Unique to this table, except that all ranks of one tensor-parallel job share it.
  [[nodiscard]] const Digest& identity() const { return identity_; }

  [[nodiscard]] Ledger& ledger() const { return ledger_; }
  [[nodiscard]] const WeightReader& reader() const { return reader_; }
  [[nodiscard]] const Backend& backend() const { return backend_; }

 private:
  Module& add(const std::string& name, Module::Kind kind, int rows, int cols);
  Module& add_absent(const std::string& name, Module::Kind kind, int rows, int cols);
  Module& add_bare(const std::string& name, Module::Kind kind, int rows, int cols,
                   const Shape& shape);
  std::unique_ptr<Vector> take_vector(const std::string& name, const Shape& shape,
                                      bool adds_one = false);
  void skip_if_zero(const std::string& bias_name);
  void load_matrix(Module& module);

  Ledger& ledger_;
  const WeightReader& reader_;
  const Backend& backend_;
  std::deque<Module> modules_;
  std::deque<Module> absent_;
  std::deque<ExpertLayer> expert_layers_;
  // These three are keyed by common_name().
  std::unordered_map<std::string, const Module*> by_name_;
  std::unordered_map<std::string, const ExpertLayer*> experts_by_name_;
  std::map<std::string, std::string, std::less<>> skipped_trees_;
  std::set<std::string, std::less<>> dense_trees_;
  const Module* head_ = nullptr;
  const Module* token_embedding_ = nullptr;
  std::vector<Fold> folds_;
  std::shared_ptr<const PoolingPlan> pooling_;
  std::string fingerprint_;
  std::unique_ptr<FileWatch> watch_;  // once the matrices are loaded
  Digest identity_;
};

// A prefix in the checkpoint's tree of module names. `scope / "child"` extends it.
struct WeightScope {
  ModuleTable* table;
  std::string name;

  WeightScope operator/(const std::string& child) const {
    return {table, name.empty() ? child : name + "." + child};
  }
  WeightScope operator/(int index) const { return *this / std::to_string(index); }
  // The first of a child's spellings that the checkpoint has, or else the first of all.
  [[nodiscard]] WeightScope first_of(std::initializer_list<const char*> children) const;
};

}  // namespace graft
