#include "checkpoint/gguf/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <tuple>
#include <utility>

#include "base/repeatable_math.h"
#include "checkpoint/config_sizes.h"
#include "checkpoint/module_names.h"

namespace graft::gguf {
namespace {

using Change = Rule::Change;

// Once the experts are apart. The largest published models have about 100,000.
constexpr std::size_t kMaxRestoredTensors = 1 << 18;

std::optional<int> parse_index(std::string_view text) {
  int index = -1;
  std::from_chars(text.data(), text.data() + text.size(), index);
  return index >= 0 && std::to_string(index) == text ? std::optional(index) : std::nullopt;
}

// Removes "<prefix>.<index>." from the start of `name`, if it is there.
std::optional<int> take_layer(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(fmt::format("{}.", prefix))) return std::nullopt;
  const std::string_view rest = name.substr(prefix.size() + 1);
  const std::size_t dot = rest.find('.');
  const auto index =
      dot == std::string_view::npos ? std::nullopt : parse_index(rest.substr(0, dot));
  if (index) name = rest.substr(dot + 1);
  return index;
}

float less_one(float value) { return value - 1; }

// exp() may have underflowed to 0.
float log_of_negated(float value) {
  return repeatable::log(value == 0 ? std::numeric_limits<float>::min() : -value);
}

StoredTensor flattened(const StoredTensor& tensor) {
  std::int64_t count = 1;
  for (const std::int64_t extent : tensor.value_shape()) count *= extent;
  return reshaped(tensor, {count});
}

// From [heads, rows, cols] to [heads * rows, cols].
StoredTensor with_heads_stacked(StoredTensor tensor) {
  if (const Shape shape = tensor.shape; shape.size() == 3) {
    tensor.shape = {shape[0] * shape[1], shape[2]};
  }
  return tensor;
}

// A shape that is not the expected one is left for the model to refuse.
StoredTensor undo(Change change, StoredTensor tensor) {
  const Shape shape = tensor.value_shape();
  switch (change) {
    case Change::kPlusOne:
      return map_values(tensor, less_one);
    case Change::kNegativeExp:
      return flattened(map_values(tensor, log_of_negated));
    case Change::kFlat:
      return flattened(tensor);
    case Change::kRow:
      if (shape.size() == 1) tensor.shape.insert(tensor.shape.begin(), 1);
      return tensor;
    case Change::kConvolution:
      return shape.size() == 2 ? reshaped(tensor, {shape[0], 1, shape[1]}) : tensor;
    case Change::kConv1d:
      // In every format, a quantized Conv1D is read as a linear layer.
      return shape.size() == 2 && tensor.blocks == nullptr ? swap_last_axes(tensor) : tensor;
    case Change::kKeysByHead:
      return with_heads_stacked(swap_last_axes(tensor));
    default:
      return tensor;
  }
}

class Restorer {
 public:
  Restorer(const Layout& layout, std::optional<int> first_draft_layer)
      : layout_(layout), first_draft_layer_(first_draft_layer) {}

  RestoredTensors run(std::vector<StoredTensor> tensors) && {
    for (StoredTensor& tensor : tensors) admit(std::move(tensor));
    split_fused();
    join_split();
    for (auto& [key, tensor] : pending_) restore(key, std::move(tensor));
    return std::move(result_);
  }

 private:
  struct Key {
    std::optional<int> layer;
    std::string stem;
    std::optional<int> expert;
    std::string suffix;

    [[nodiscard]] Key with_stem(std::string other) const {
      return {layer, std::move(other), expert, suffix};
    }
    bool operator<(const Key& other) const {
      return std::tie(layer, stem, expert, suffix) <
             std::tie(other.layer, other.stem, other.expert, other.suffix);
    }
  };

  void skip(StoredTensor tensor, const char* reason) {
    result_.skip_reasons[tensor.name] = reason;
    result_.tensors.push_back(std::move(tensor));
  }

  void add(Key key, const StoredTensor& tensor) {
    if (pending_.size() >= kMaxRestoredTensors) {
      tensor.fail("has more experts than any model. The file is corrupt; download it again.",
                  Fault::kCorruptFile);
    }
    const auto [entry, is_new] = pending_.emplace(std::move(key), tensor);
    if (is_new) return;
    tensor.fail(fmt::format("holds the same weights as '{}' of {}. Convert the model again.",
                            entry->second.name, entry->second.file->name()),
                Fault::kExtraTensor);
  }

  void admit(StoredTensor tensor) {
    const StoredName name(tensor.name);
    if (name.layer && first_draft_layer_ && *name.layer >= *first_draft_layer_) {
      return skip(std::move(tensor), "the draft head changes no answer");
    }
    const bool is_stack = name.stem.ends_with("_exps") && !name.expert && !name.suffix.empty();
    if (!is_stack) return add({name.layer, name.stem, name.expert, name.suffix}, tensor);
    if (tensor.shape.size() != (name.suffix == ".bias" ? 2U : 3U) || tensor.shape[0] > kMaxCount) {
      refuse_shape(tensor);
    }
    for (int expert = 0; expert < tensor.shape[0]; ++expert) {
      add({name.layer, name.stem, expert, name.suffix}, slice(tensor, expert));
    }
  }

  [[noreturn]] static void refuse_shape(const StoredTensor& tensor) {
    tensor.fail(fmt::format("has shape {}, which does not fit the modules that it holds. The file "
                            "is corrupt; download it again.",
                            format_shape(tensor.value_shape())),
                Fault::kConfigMismatch);
  }

  // The inputs of another module of the same layer, or 0 if it has none.
  [[nodiscard]] std::int64_t inputs_of(const Key& key, const char* stem) const {
    const auto found = pending_.find({key.layer, stem, {}, ".weight"});
    if (found == pending_.end() || found->second.shape.empty()) return 0;
    return found->second.value_shape().back();
  }

  // The stem and the number of rows of each module that the converter put into this tensor.
  [[nodiscard]] std::vector<std::pair<const char*, std::int64_t>> parts_of(
      const Key& key, std::int64_t rows) const {
    if (key.stem == "ffn_gate_up_exps") {
      return {{"ffn_gate_exps", rows / 2}, {"ffn_up_exps", rows / 2}};
    }
    if (key.stem == "ssm_beta_alpha") return {{"ssm_beta", rows / 2}, {"ssm_alpha", rows / 2}};
    if (key.stem == "attn_qkv_gate") {
      const std::int64_t gate = inputs_of(key, "ssm_out");
      return {{"attn_qkv", rows - gate}, {"attn_gate", gate}};
    }
    if (key.stem != "attn_qkv") return {};
    const std::int64_t q = layout_.query_factor * inputs_of(key, "attn_output");
    if (q == 0) return {};
    return {{"attn_q", q}, {"attn_k", (rows - q) / 2}, {"attn_v", (rows - q) / 2}};
  }

  void split_fused() {
    for (auto entry = pending_.begin(); entry != pending_.end();) {
      const auto& [key, tensor] = *entry;
      const std::int64_t rows = tensor.shape.empty() ? 0 : tensor.shape[0];
      const auto parts = parts_of(key, rows);
      std::int64_t first = 0;
      for (const auto& [stem, count] : parts) {
        if (count <= 0 || count > rows - first ||
            (tensor.blocks != nullptr && tensor.shape.size() < 2)) {
          refuse_shape(tensor);
        }
        add(key.with_stem(stem), slice(tensor, first, count));
        first += count;
      }
      if (!parts.empty() && first != rows) refuse_shape(tensor);
      entry = parts.empty() ? std::next(entry) : pending_.erase(entry);
    }
  }

  // Also undoes each rule's change, which applies to the first part alone.
  void join_split() {
    for (auto entry = pending_.begin(); entry != pending_.end();) {
      auto& [key, tensor] = *entry;
      const Rule* rule = layout_.find(key.stem, key.layer.has_value());
      if (rule == nullptr || rule->joined.empty()) {
        ++entry;
        continue;
      }
      auto second = pending_.extract(key.with_stem(rule->joined));
      if (second.empty()) {
        tensor.fail(fmt::format("is half of a module, but its '{}' is missing. Convert the model "
                                "again.",
                                rule->joined),
                    Fault::kMissingTensor);
      }
      if (is_also_stored_whole(key, *rule)) {
        skip(std::move(tensor), "the file also has the module whole");
        skip(std::move(second.mapped()), "the file also has the module whole");
        entry = pending_.erase(entry);
      } else if (rule->may_stay_apart && tensor.blocks != second.mapped().blocks) {
        keep_apart(key, *rule, {tensor, second.mapped()});
        entry = pending_.erase(entry);
      } else {
        tensor = join_rows(undo(rule->change, tensor), with_heads_stacked(second.mapped()));
        ++entry;
      }
    }
  }

  void keep_apart(const Key& key, const Rule& rule, std::array<StoredTensor, 2> parts) {
    for (const StoredTensor& part : parts) {
      if (part.shape.size() != 2) refuse_shape(part);
    }
    const Order order = rule.rows(parts[0].shape[0] + parts[1].shape[0]);
    if (order.empty()) refuse_shape(parts[0]);
    Order rows(order.size());
    for (int row = 0; row < std::ssize(order); ++row) rows[order[row]] = row;
    auto next = rows.begin();
    for (int index = 0; StoredTensor & part : parts) {
      part.arrangement = std::make_shared<const Arrangement>(Arrangement{
          .stored_bytes = part.bytes.size(), .rows_in_whole = Order(next, next + part.shape[0])});
      next += part.shape[0];
      emit(key, fmt::format("{}.{}{}", rule.name, index++, key.suffix), std::move(part));
    }
  }

  // `name` is relative to the key's layer, if it has one.
  void emit(const Key& key, const std::string& name, StoredTensor tensor) {
    const std::string layer = key.layer ? fmt::format("{}.{}.", layout_.layers, *key.layer) : "";
    tensor.former_name = std::exchange(tensor.name, layer + name);
    result_.tensors.push_back(std::move(tensor));
  }

  [[nodiscard]] bool is_also_stored_whole(const Key& key, const Rule& rule) const {
    return std::ranges::any_of(layout_.inner, [&](const Rule& other) {
      return other.name == rule.name && other.joined.empty() &&
             pending_.contains(key.with_stem(other.stored));
    });
  }

  void restore(const Key& key, StoredTensor tensor) {
    const Rule* whole = layout_.find(key.stem + key.suffix, key.layer.has_value());
    const Rule* rule = whole != nullptr ? whole : layout_.find(key.stem, key.layer.has_value());
    if (rule == nullptr) {
      tensor.fail(
          "is no tensor of this architecture as graft runs it, and ignoring it could change the "
          "answers. Use a file that llama.cpp's converter wrote.",
          Fault::kExtraTensor);
    }
    if (rule->change == Change::kSetting)
      return skip(std::move(tensor), "the config stands for it");
    if (rule->joined.empty()) tensor = undo(rule->change, std::move(tensor));
    if (const Shape shape = tensor.value_shape(); !shape.empty()) {
      if (tensor.blocks != nullptr && shape.size() == 1) tensor = map_values(tensor);
      if (rule->rows) tensor = reorder_rows(tensor, rule->rows(shape.front()));
      if (rule->columns && key.suffix == ".weight") {
        tensor = reorder_columns(tensor, rule->columns(shape.back()));
      }
    }
    const std::string name = fmt::format(fmt::runtime(rule->name), key.expert.value_or(0));
    emit(key, whole != nullptr ? name : name + key.suffix, std::move(tensor));
  }

  const Layout& layout_;
  std::optional<int> first_draft_layer_;
  std::map<Key, StoredTensor> pending_;
  RestoredTensors result_;
};

}  // namespace

StoredName::StoredName(std::string_view name) : layer(take_layer(name, "blk")) {
  if (const std::string_view leaf = leaf_of(name); leaf == "weight" || leaf == "bias") {
    suffix = fmt::format(".{}", leaf);
    name = parent_of(name);
  }
  expert = parse_index(leaf_of(name));
  stem = expert ? fmt::format("{}_exps", parent_of(name)) : std::string(name);
}

void Layout::set(std::initializer_list<Rule> rules) {
  for (const Rule& rule : rules) {
    std::erase_if(inner, [&](const Rule& old) { return old.stored == rule.stored; });
    inner.push_back(rule);
  }
}

const Rule* Layout::find(std::string_view stored, bool is_in_layer) const {
  const std::vector<Rule>& rules = is_in_layer ? inner : outer;
  const auto found = std::ranges::find(rules, stored, &Rule::stored);
  return found == rules.end() ? nullptr : &*found;
}

std::string Layout::stored_name(std::string_view name) const {
  std::string_view rest = name;
  const std::optional<int> layer = take_layer(rest, layers);
  const std::string prefix = layer ? fmt::format("blk.{}.", *layer) : "";
  const int expert = parse_index(leaf_of(parent_of(parent_of(rest)))).value_or(0);
  const std::vector<Rule>& rules = layer ? inner : outer;
  // A family's own rules come last.
  for (auto rule = rules.rbegin(); rule != rules.rend(); ++rule) {
    const std::string own = fmt::format(fmt::runtime(rule->name), expert);
    if (rest == own) return prefix + rule->stored;
    if (parent_of(rest) == own) return fmt::format("{}{}.{}", prefix, rule->stored, leaf_of(rest));
  }
  return std::string(name);
}

RestoredTensors restore_tensors(const Layout& layout, std::vector<StoredTensor> tensors,
                                std::optional<int> first_draft_layer) {
  return Restorer(layout, first_draft_layer).run(std::move(tensors));
}

}  // namespace graft::gguf
