#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/arrangement.h"

// What llama.cpp's converter does to a family's tensors, as a table, and how to undo it.

namespace graft::gguf {

// Gives the order of an axis of this size, or an empty one if the size is wrong.
using MakeOrder = std::function<Order(std::int64_t size)>;

// One module, whose ".weight" and ".bias" keep their endings, or one tensor by its whole name.
struct Rule {
  enum class Change : std::uint8_t {
    kNone,
    kPlusOne,      // stored as 1 + w
    kNegativeExp,  // a vector, stored as -exp(w)
    kFlat,         // a vector, stored with more axes
    kRow,          // [1, inputs], perhaps stored without its first axis
    kConvolution,  // [channels, 1, width], stored without its second axis
    kConv1d,       // [inputs, outputs], stored transposed
    kKeysByHead,   // [heads * outputs, inputs], stored as [heads, inputs, outputs]
    kSetting,      // not a parameter: it stands for keys of the config
  };

  std::string stored;  // such as "attn_q"
  std::string name;    // such as "self_attn.q_proj". In an expert's, "{}" stands for its index.
  Change change = Change::kNone;
  MakeOrder rows;  // of the weight and the bias, after any joining
  MakeOrder columns;
  std::string joined;  // a stored module whose rows follow this one's
  // Whether the model can run the two as they are stored. See Arrangement::rows_in_whole.
  bool may_stay_apart = false;
};

struct Layout {
  std::string layers = "model.layers";  // Hugging Face's name for "blk"
  std::vector<Rule> outer;              // the tensors outside the layers
  std::vector<Rule> inner;              // those of a layer, with names relative to it
  // The outputs of q_proj for each input of o_proj, if attn_qkv may hold three modules. Otherwise
  // 0.
  int query_factor = 1;

  // Adds rules to `inner`. Each replaces any for the same stored name.
  void set(std::initializer_list<Rule> rules);
  // For a name in a layer, or outside the layers. Null if there is none.
  [[nodiscard]] const Rule* find(std::string_view stored, bool is_in_layer) const;
  // The file's name for a tensor that has `name` in Hugging Face's checkpoint, or else `name`.
  [[nodiscard]] std::string stored_name(std::string_view name) const;
};

// The parts of a tensor's name, such as "blk.3.ffn_up.7.weight".
struct StoredName {
  explicit StoredName(std::string_view name);

  std::optional<int> layer;
  std::string stem;           // an expert's has "_exps", as if the experts were merged
  std::optional<int> expert;  // older converters store the experts one by one
  std::string suffix;         // ".weight", ".bias" or empty
};

struct RestoredTensors {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::string> skip_reasons;  // by name, as in Ledger::skip
};

// Gives the tensors Hugging Face's names and meaning, with the experts one by one. Layers from
// `first_draft_layer` on are skipped. Reads no values. Throws CheckpointError, as for a tensor that
// the layout lacks.
RestoredTensors restore_tensors(const Layout& layout, std::vector<StoredTensor> tensors,
                                std::optional<int> first_draft_layer = {});

}  // namespace graft::gguf
