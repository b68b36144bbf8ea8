#include "lora/load_mix.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "graft/errors.h"
#include "lora/adapter_pooling.h"
#include "lora/bind_adapter.h"
#include "lora/matrices.h"
#include "lora/rebase/move_adapter.h"
#include "pooling/plan.h"

namespace graft {
namespace {

constexpr const char* kMixOverflows = "overflows float32 in the mix. Use smaller weights.";

struct ReadMember {
  PeftAdapter adapter;
  float weight = 0;
  AdapterInfo info;
};

// One member's LoRA on one module. It adds factor * B A.
struct MixTerm {
  const ModuleChange* change = nullptr;
  float factor = 0;
};

// What the adapter does besides adding to modules' outputs, or nothing.
std::optional<std::string> find_unmixable(const PeftAdapter& adapter, const ModuleTable& model) {
  if (adapter.is_classifier) return "is a classifier, with a head of its own";
  if (!adapter.config.invocation_tokens().empty()) {
    return "is an aLoRA, which applies only from its invocation on";
  }
  for (const auto& [id, change] : adapter.changes) {
    const Module& module = *change.module;
    if (change.magnitude) return "uses DoRA, which rescales the whole weight";
    if (change.token_rows) return fmt::format("replaces tokens' rows in '{}'", module.name);
    if (change.rows() != module.rows) return fmt::format("resizes the tokens of '{}'", module.name);
    if (change.weight && !is_models_own(model, module, "weight", *change.weight)) {
      return fmt::format("replaces the weight of '{}'", module.name);
    }
    if (change.bias && !is_models_own(model, module, "bias", *change.bias)) {
      return fmt::format("replaces the bias of '{}'", module.name);
    }
  }
  return std::nullopt;
}

ReadMember read_member(const MixMember& member, const ModuleTable& model,
                       std::string_view expert_layout) {
  const std::string folder = printable(member.folder.string());
  if (!std::isfinite(member.weight)) {
    throw AdapterError(
        fmt::format("{}: its weight is {}. Give a finite float32.", folder, member.weight));
  }
  ReadMember read{read_peft_adapter(member.folder, model, expert_layout), member.weight};
  read.info.version = version_of(read.adapter);
  if (!member.version.empty() && member.version != read.info.version) {
    throw AdapterError(fmt::format(
        "{}: the files have changed since the adapter was loaded, and a mix is made from its "
        "members' files. Restore them, or load the adapter anew.",
        folder));
  }
  if (member.scales) move_adapter(read.adapter, model, *member.scales, read.info);
  if (const auto cause = find_unmixable(read.adapter, model)) {
    throw AdapterError(fmt::format(
        "{}: this adapter {}, so a weighted sum with it has no exact meaning. Use it alone.",
        folder, *cause));
  }
  return read;
}

StoredTensor stack_scaled_a(std::span<const MixTerm> terms) {
  const StoredTensor& first = terms[0].change->lora_a.value();
  std::vector<float> values;
  for (const auto& [change, factor] : terms) {
    for (const float value : change->lora_a.value().to_floats()) values.push_back(value * factor);
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    first.fail(kMixOverflows);
  }
  return with_values(first, {std::ssize(values) / first.shape[1], first.shape[1]}, values);
}

bool share_scaled_a(const MixTerm& one, const MixTerm& other) {
  return one.factor == other.factor &&
         is_same_view(one.change->lora_a.value(), other.change->lora_a.value());
}

ModuleChange::Slot sum_lora_biases(std::span<const MixTerm> terms) {
  const StoredTensor* last = nullptr;
  std::vector<float> sum;
  for (const auto& [change, factor] : terms) {
    if (!change->lora_bias) continue;
    last = &*change->lora_bias;
    const std::vector<float> values = last->to_floats();
    sum.resize(values.size());
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
  }
  if (last == nullptr) return std::nullopt;
  return with_values(*last, last->shape, sum);
}

// By module id. A member of weight 0 has none.
std::map<int, std::vector<MixTerm>> gather_terms(std::span<const ReadMember> members) {
  std::map<int, std::vector<MixTerm>> terms;
  for (const ReadMember& member : members) {
    for (const auto& [id, change] : member.adapter.changes) {
      if (!change.lora_a || member.weight == 0) continue;
      const float factor = member.weight * change.scale;
      if (!std::isfinite(factor)) {
        change.lora_a->fail(kMixOverflows);
      }
      terms[id].push_back({&change, factor});
    }
  }
  return terms;
}

void check_summed_rank(std::span<const MixTerm> terms, int max_rank) {
  std::int64_t rank = 0;
  for (const MixTerm& term : terms) rank += term.change->lora_a.value().shape[0];
  if (rank <= max_rank) return;
  throw AdapterError(fmt::format(
      "The ranks of the mix add up to {} in '{}', above --max-lora-rank. Raise or drop that flag.",
      rank, terms[0].change->module->name));
}

// The sentence-transformers files of any member. All the members must pool alike.
std::optional<SentenceFiles> find_common_files(std::span<const ReadMember> members,
                                               const ModuleTable& model) {
  const Digest first = plan_adapter(members[0].adapter, model)->digest();
  std::optional<SentenceFiles> files = members[0].adapter.sentence_files;
  for (const ReadMember& member : members.subspan(1)) {
    if (plan_adapter(member.adapter, model)->digest() != first) {
      throw AdapterError(fmt::format(
          "{} and {} pool differently or have different Dense layers, so their weighted sum has no "
          "exact meaning. Use each alone.",
          members[0].adapter.file->name(), member.adapter.file->name()));
    }
    if (!files) files = member.adapter.sentence_files;
  }
  return files;
}

PeftAdapter add_up(std::span<const ReadMember> members, const ModuleTable& model,
                   std::optional<int> max_rank) {
  PeftAdapter mix{members[0].adapter.config, members[0].adapter.file};
  mix.sentence_files = find_common_files(members, model);
  mix.change_of(model.token_embedding());
  mix.change_of(model.head());
  std::span<const MixTerm> last_terms;
  ModuleChange::Slot last_a;
  for (const auto& [id, terms] : gather_terms(members)) {
    if (max_rank) check_summed_rank(terms, *max_rank);
    const ModuleChange& first = *terms[0].change;
    ModuleChange& sum = mix.change_of(*first.module);
    if (terms.size() == 1) {
      // The tensors stay as stored, so that a lone member of weight 1 is exactly that adapter.
      sum.lora_a = first.lora_a;
      sum.lora_b = first.lora_b;
      sum.lora_bias = first.lora_bias;
      sum.scale = terms[0].factor;
      continue;
    }
    // The gate and up of a fused expert are consecutive, and go on sharing one A.
    if (!std::ranges::equal(terms, last_terms, share_scaled_a)) last_a = stack_scaled_a(terms);
    last_terms = terms;
    std::vector<StoredTensor> each_b;
    for (const MixTerm& term : terms) each_b.push_back(term.change->lora_b.value());
    sum.lora_a = last_a;
    sum.lora_b = side_by_side(each_b);
    sum.lora_bias = sum_lora_biases(terms);
    sum.scale = 1;
  }
  return mix;
}

AdapterInfo describe_mix(std::span<const ReadMember> members) {
  AdapterInfo info;
  Digest version;
  for (const ReadMember& member : members) {
    version = version.with_text(member.info.version).with_value(member.weight);
    info.is_moved = info.is_moved || member.info.is_moved;
    std::ranges::copy(member.adapter.warnings, std::back_inserter(info.warnings));
    std::ranges::copy(member.info.warnings, std::back_inserter(info.warnings));
  }
  info.version = fmt::format("{:016x}{:016x}", version.high, version.low);
  return info;
}

}  // namespace

std::shared_ptr<const LoraAdapter> load_mix(std::span<const MixMember> members,
                                            const ModuleTable& model, std::optional<int> max_rank,
                                            std::string_view expert_layout) {
  if (members.empty()) throw AdapterError("A mix has no members. Give at least one.");
  try {
    std::vector<ReadMember> read;
    for (const MixMember& member : members)
      read.push_back(read_member(member, model, expert_layout));
    // The order of a sum changes its rounding, so it is fixed by the members' contents.
    std::ranges::stable_sort(read, {}, [](const ReadMember& member) {
      return std::tie(member.info.version, member.weight);
    });
    return bind_adapter(add_up(read, model, max_rank), model, describe_mix(read));
  } catch (const CheckpointError& error) {
    throw AdapterError(error.fault(), error.subject(), error.what());
  }
}

}  // namespace graft
