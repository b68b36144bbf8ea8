#include "inspect/values.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "inspect/problems.h"
#include "quant/compare.h"

namespace graft {
namespace {

constexpr int kSampleRows = 64;

// The mean of code - zero_point over a sample of rows, in quantization steps.
double mean_step(const CanonicalWeight& weight, const AffineIntForm& form) {
  double sum = 0;
  double count = 0;
  for (int row = 0; row < weight.rows; row += ceil_div(weight.rows, kSampleRows)) {
    for (int col = 0; col < weight.cols; ++col) {
      const int zero = form.zeros[product(form.scales.group_of(col), weight.rows) + row];
      sum += static_cast<int>(form.codes.at(row, col)) - zero;
    }
    count += weight.cols;
  }
  return sum / count;
}

struct Reading {
  std::optional<Problem> problem;
  std::optional<double> gptq_mean_step;
};

// A matrix's weights average close to zero. The two versions of GPTQ store zero points that differ
// by one, so under the wrong version every matrix averages one quantization step. Loading detects
// this only for symmetric files, where the evidence is certain.
std::optional<Problem> find_wrong_gptq_version(const ModuleTable& modules,
                                               const std::vector<Reading>& readings) {
  constexpr double kSlack = 0.35;
  const auto is_gptq = [](const Reading& each) { return each.gptq_mean_step.has_value(); };
  const auto total = std::ranges::count_if(readings, is_gptq);
  for (const int shift : {-1, 1}) {
    const auto is_shifted = [shift](const Reading& each) {
      return std::abs(each.gptq_mean_step.value_or(0) - shift) < kSlack;
    };
    const auto count = std::ranges::count_if(readings, is_shifted);
    if (4 * count <= 3 * total) continue;
    const auto first = std::ranges::find_if(readings, is_shifted) - readings.begin();
    const std::string tensor = modules.all()[first].name + ".qzeros";
    return Problem{
        Fault::kGptqVersion, tensor,
        fmt::format("In {} of {} matrices the weights average one step too {}, so zero points such "
                    "as '{}' are of GPTQ version {}, though the config says {}. Set "
                    "'checkpoint_format' to '{}'.",
                    count, total, shift < 0 ? "low" : "high", tensor, shift < 0 ? 2 : 1,
                    shift < 0 ? 1 : 2, shift < 0 ? "gptq_v2" : "gptq")};
  }
  return std::nullopt;
}

}  // namespace

void inspect_values(const EngineOptions& options, const LoadedModel& model, ThreadPool& pool,
                    CheckpointFacts& facts) {
  const ModuleTable& modules = model.modules();
  const Checkpoint checkpoint = open_checkpoint(source_of(options, true));
  const std::unique_ptr<Ledger> tensors = checkpoint.map_tensors();
  Ledger& ledger = *tensors;
  const WeightReader reader(checkpoint.side_configs, model.config(), "", ledger);
  std::vector<Reading> readings(modules.all().size());
  pool.run(static_cast<int>(readings.size()), [&](int id, int /*thread*/) {
    const Module& module = modules.all()[id];
    readings[id].problem = attempt([&] {
      for (const char* suffix : {".bias", module.is_bare ? "" : ".weight"}) {
        const StoredTensor* vector = ledger.find(module.name + suffix);
        if (vector != nullptr && (!module.is_matrix() || vector->name.ends_with(".bias"))) {
          vector->require_finite();
        }
      }
      if (!module.is_matrix() || module.tied_to != nullptr) return;
      const CanonicalWeight weight = reader.read(modules.spec_of(module)).weight;
      const auto* ints = std::get_if<AffineIntForm>(&weight.form);
      if (ints != nullptr && !reader.is_awq() && ledger.find(module.name + ".qzeros") != nullptr) {
        readings[id].gptq_mean_step = mean_step(weight, *ints);
      }
      reader.release(modules.spec_of(module));
    });
  });
  for (const Reading& reading : readings) record(reading.problem, facts.problems);
  record(find_wrong_gptq_version(modules, readings), facts.problems);
  if (facts.problems.empty() && !facts.stored_head.empty()) {
    facts.head_equals_embedding =
        are_nearly_equal(reader.read(modules.spec_of(modules.head())).weight,
                         reader.read(modules.spec_of(modules.token_embedding())).weight);
  }
}

}  // namespace graft
