#pragma once

#include <functional>
#include <map>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "support/random_weights.h"

// MoE layers that any backend can run, with expected results computed in double precision.

namespace graft::test {

struct ExpertsCase {
  std::string name;
  RouterSpec router;
  Gating gating;
  bool is_gated = true;
  bool has_biases = false;
  bool has_selection_bias = false;
  bool has_expert_scales = false;
  std::vector<Form> forms = {Form::kF16};  // assigned to the matrices round-robin
  bool shuffles_columns = false;           // each quantized matrix in an order of its own
  int num_experts = 8;
  int hidden_size = 32;
  int intermediate_size = 48;
  int num_rows = 11;
};

// The routers and gatings of real families, and experts in every form.
std::vector<ExpertsCase> experts_cases();

inline std::ostream& operator<<(std::ostream& out, const ExpertsCase& spec) {
  return out << spec.name;
}

// Seeded data for a case. Rows use three expert banks: the base model's; one with LoRA and DoRA
// gains on every matrix; and one with a different LoRA rank on a few matrices, which also replaces
// one base matrix.
struct ExpertsData {
  using Matrix = std::shared_ptr<const CanonicalWeight>;
  struct Linear {
    Matrix weight, lora_a, lora_b;
    float scale = 0;
    std::vector<float> gain, bias;
  };
  struct Bank {
    std::vector<std::array<Linear, 3>> experts;  // gate, up and down
    std::vector<float> expert_scales, selection_bias;
  };

  explicit ExpertsData(ExpertsCase of_case);

  // [rows, hidden_size]
  [[nodiscard]] std::vector<double> expected() const;
  // The largest error of a value, as a fraction of the largest expected magnitude in its row.
  [[nodiscard]] double relative_error(std::span<const float> actual) const;

  ExpertsCase spec;
  std::vector<Bank> banks;
  std::vector<int> bank_of_row;
  std::vector<float> x;
  std::vector<float> logits;
};

// The expert banks of `data`, loaded on `backend`. Both arguments must outlive this object.
class LoadedExperts {
 public:
  // Keeps only outputs [first_output, end_output) of each matrix, as a tensor-parallel rank does.
  LoadedExperts(Backend& backend, const ExpertsData& data, int first_output = 0,
                int end_output = 1 << 30);

  // For the data's rows in [begin, end).
  [[nodiscard]] std::vector<ExpertSegment> segments(int begin, int end) const;
  // The op's results for those rows, or for all of them.
  [[nodiscard]] std::vector<float> run(int begin, int end,
                                       std::function<Tensor(Tensor)> gather = {}) const;
  [[nodiscard]] std::vector<float> run() const { return run(0, data_.spec.num_rows); }

 private:
  [[nodiscard]] int count_kept(int num_outputs) const;
  const Weight* load(const ExpertsData::Matrix& matrix, WeightUse use);
  const Vector* load(const std::vector<float>& values);
  Projection load(const ExpertsData::Linear& linear);

  Backend& backend_;
  const ExpertsData& data_;
  int first_output_;
  int end_output_;
  std::map<ExpertsData::Matrix, std::unique_ptr<Weight>> weights_;
  std::vector<std::unique_ptr<Resource>> resources_;
  std::vector<ExpertSegment> banks_;  // with no rows
};

// Checks that every backend has to pass. They report failures to GoogleTest.
void expect_rows_alone_keep_their_bits(Backend& backend, const ExpertsData& data);
void expect_shares_keep_their_bits(Backend& backend, const ExpertsData& data);
void expect_ties_go_to_the_lower_expert_and_nans_pass(Backend& backend);

}  // namespace graft::test
