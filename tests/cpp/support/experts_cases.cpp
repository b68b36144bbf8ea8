#include "support/experts_cases.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "quant/canonical.h"

namespace graft::test {
namespace {

using Doubles = std::vector<double>;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return x * logistic(x);
    case Activation::kQuickGelu:
      return x * logistic(1.702 * x);
    case Activation::kReluSquared:
      return x > 0 ? x * x : 0;
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    default:
      throw std::logic_error("no family's experts use this activation");
  }
}

Doubles times(const CanonicalWeight& weight, const Doubles& x) {
  Doubles out(weight.rows);
  std::vector<float> row(weight.cols);
  for (int i = 0; i < weight.rows; ++i) {
    dequantize_row(weight, i, row);
    out[i] = std::inner_product(row.begin(), row.end(), x.begin(), 0.0);
  }
  return out;
}

Doubles times(const ExpertsData::Linear& linear, const Doubles& x) {
  Doubles out = times(*linear.weight, x);
  const Doubles added =
      linear.lora_a ? times(*linear.lora_b, times(*linear.lora_a, x)) : Doubles(out.size());
  for (std::size_t i = 0; i < out.size(); ++i) {
    out[i] += linear.scale * added[i];
    if (!linear.gain.empty()) out[i] *= linear.gain[i];
    if (!linear.bias.empty()) out[i] += linear.bias[i];
  }
  return out;
}

Doubles expert_output(const std::array<ExpertsData::Linear, 3>& expert, const Gating& gating,
                      const Doubles& x) {
  const auto& [gate, up, down] = expert;
  const double limit = gating.limit.value_or(INFINITY);
  Doubles values = times(gate, x);
  for (double& value : values) value = activated(gating.activation, std::min(value, limit));
  if (up.weight) {
    const Doubles ups = times(up, x);
    for (std::size_t i = 0; i < ups.size(); ++i) {
      values[i] *= std::clamp(ups[i], -limit, limit) + gating.up_offset;
    }
  }
  return times(down, values);
}

std::vector<int> top_k(const Doubles& values, int count) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int index) { return values[index]; });
  order.resize(count);
  return order;
}

// The experts that a row picks.
std::vector<int> choose(const Doubles& logits, const RouterSpec& router,
                        const std::vector<float>& bias) {
  Doubles selection_scores(logits.size());
  for (std::size_t i = 0; i < logits.size(); ++i) {
    selection_scores[i] = logistic(logits[i]) + (bias.empty() ? 0 : bias[i]);
  }
  const int size = static_cast<int>(logits.size()) / router.num_groups;
  Doubles group_sums;
  for (auto first = selection_scores.begin(); first != selection_scores.end(); first += size) {
    const Doubles group(first, first + size);
    double& sum = group_sums.emplace_back();
    for (const int best : top_k(group, std::min(2, size))) sum += group[best];
  }
  Doubles masked(logits.size(), -INFINITY);
  for (const int group : top_k(group_sums, router.num_open_groups)) {
    for (int i = group * size; i < (group + 1) * size; ++i) masked[i] = selection_scores[i];
  }
  return top_k(masked, router.num_picks);
}

double score_of(int expert, const Doubles& logits, const std::vector<int>& picks,
                RouterScore score) {
  const bool is_sigmoid = score == RouterScore::kSigmoid || score == RouterScore::kSigmoidOfPicked;
  const auto mass = [&](double logit) { return is_sigmoid ? logistic(logit) : std::exp(logit); };
  if (score == RouterScore::kSigmoid) return mass(logits[expert]);
  double total = 0;
  for (int other = 0; other < std::ssize(logits); ++other) {
    const bool counts = score == RouterScore::kSoftmax || std::ranges::count(picks, other) > 0;
    if (counts) total += mass(logits[other]);
  }
  return mass(logits[expert]) / total;
}

template <class T>
std::span<const T> rows_in(const std::vector<T>& values, int width, int begin, int end) {
  return std::span(values).subspan(product(begin, width), product(end - begin, width));
}

std::vector<float> columns_in(const std::vector<float>& values, int width, int begin, int end) {
  std::vector<float> kept;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto col = static_cast<int>(i % width);
    if (begin <= col && col < end) kept.push_back(values[i]);
  }
  return kept;
}

std::vector<std::uint32_t> bits_in(std::span<const float> values) {
  std::vector<std::uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), std::bit_cast<std::uint32_t, float>);
  return bits;
}

}  // namespace

std::vector<ExpertsCase> experts_cases() {
  using enum RouterScore;
  return {
      {.name = "mixtral", .router = {2, kSoftmaxOfPicked}, .forms = {Form::kInt4}},
      {.name = "qwen2_moe", .router = {3, kSoftmax}, .num_experts = 6, .intermediate_size = 40},
      {.name = "llama4", .router = {.num_picks = 1, .score = kSigmoid, .weighs_inputs = true}},
      {.name = "gemma4",
       .router = {2, kSoftmaxOfPicked},
       .gating = {Activation::kGeluTanh},
       .has_expert_scales = true},
      {.name = "deepseek_v3",
       .router = {4, kSigmoidOfPicked, 4, 2, 2.5F},
       .has_selection_bias = true,
       .num_experts = 16},
      {.name = "glm4_moe", .router = {3, kSigmoidOfPicked}, .has_selection_bias = true},
      {.name = "gpt_oss",
       .router = {2, kSoftmaxOfPicked},
       .gating = {Activation::kQuickGelu, 2.0F, 1.0F},
       .has_biases = true},
      {.name = "nemotron_h",
       .router = {2, kSigmoid, 1, 1, 2.5F},
       .gating = {Activation::kReluSquared},
       .is_gated = false,
       .has_selection_bias = true},
      {.name = "groups_without_a_bias", .router = {2, kSoftmax, 4, 1}, .num_experts = 12},
      {.name = "softmax_with_a_bias",
       .router = {2, kSoftmaxOfPicked, 8, 3},
       .has_selection_bias = true},
      {.name = "activation_order",
       .router = {2, kSoftmaxOfPicked},
       .forms = {Form::kInt4},
       .shuffles_columns = true,
       .num_experts = 4,
       .hidden_size = 64},
      {.name = "mixed_forms",
       .router = {2, kSoftmaxOfPicked},
       .forms = {Form::kInt4, Form::kBf16, Form::kFp8, Form::kCodebook, Form::kInt8},
       .num_experts = 5},
  };
}

ExpertsData::ExpertsData(ExpertsCase of_case) : spec(std::move(of_case)), banks(3) {
  Random random(11);
  const auto matrix = [&](Form form, int rows, int cols) {
    return std::make_shared<const CanonicalWeight>(
        random_weight(form, rows, cols, {32, spec.shuffles_columns}, random));
  };
  const auto add_lora = [&](Linear& linear, int rank) {
    linear.lora_a = matrix(Form::kF16, rank, linear.weight->cols);
    linear.lora_b = matrix(Form::kF16, linear.weight->rows, rank);
    linear.scale = 2.0F / static_cast<float>(rank);
  };
  std::size_t turn = 0;
  for (int index = 0; index < spec.num_experts; ++index) {
    for (Bank& bank : banks) bank.experts.emplace_back();
    for (int part = 0; part < 3; ++part) {
      if (part == 1 && !spec.is_gated) continue;
      const int rows = part == 2 ? spec.hidden_size : spec.intermediate_size;
      const int cols = part == 2 ? spec.intermediate_size : spec.hidden_size;
      Linear linear{matrix(spec.forms[turn++ % spec.forms.size()], rows, cols)};
      if (spec.has_biases) linear.bias = random_floats(rows, random);
      for (Bank& bank : banks) bank.experts.back()[part] = linear;

      Linear& with_dora = banks[1].experts.back()[part];
      add_lora(with_dora, 4);
      with_dora.gain = random_floats(rows, random);
      Linear& with_few = banks[2].experts.back()[part];
      if ((index + part) % 2 == 0) add_lora(with_few, 20);
      if (index % 3 == part) with_few.weight = matrix(Form::kF16, rows, cols);
    }
  }
  for (Bank& bank : banks) {
    if (spec.has_expert_scales) bank.expert_scales = random_floats(spec.num_experts, random);
    if (spec.has_selection_bias) bank.selection_bias = random_floats(spec.num_experts, random);
  }
  // The base model's bank is used by two row ranges, with the adapters' banks between them.
  for (int row = 0; row < spec.num_rows; ++row) bank_of_row.push_back(row * 4 / spec.num_rows % 3);
  x = random_floats(product(spec.num_rows, spec.hidden_size), random);
  logits = random_floats(product(spec.num_rows, spec.num_experts), random);
  for (float& logit : logits) logit *= 3;
}

std::vector<double> ExpertsData::expected() const {
  Doubles out(x.size());
  for (int row = 0; row < spec.num_rows; ++row) {
    const Bank& bank = banks[bank_of_row[row]];
    const auto own_logits = rows_in(logits, spec.num_experts, row, row + 1);
    const Doubles scores(own_logits.begin(), own_logits.end());
    const std::vector<int> picks = choose(scores, spec.router, bank.selection_bias);
    for (const int pick : picks) {
      const double weight = score_of(pick, scores, picks, spec.router.score) * spec.router.scale *
                            (spec.has_expert_scales ? bank.expert_scales[pick] : 1);
      Doubles input;
      for (const float value : rows_in(x, spec.hidden_size, row, row + 1)) {
        input.push_back(spec.router.weighs_inputs ? weight * value : value);
      }
      std::size_t next = product(row, spec.hidden_size);
      for (const double value : expert_output(bank.experts[pick], spec.gating, input)) {
        out[next++] += spec.router.weighs_inputs ? value : weight * value;
      }
    }
  }
  return out;
}

double ExpertsData::relative_error(std::span<const float> actual) const {
  const Doubles all = expected();
  if (actual.size() != all.size()) return INFINITY;
  double worst = 0;
  for (int row = 0; row < spec.num_rows; ++row) {
    const auto wanted = rows_in(all, spec.hidden_size, row, row + 1);
    const double largest = std::max(std::ranges::max(wanted), -std::ranges::min(wanted));
    for (int i = 0; i < spec.hidden_size; ++i) {
      const double error = std::abs(actual[product(row, spec.hidden_size) + i] - wanted[i]);
      if (std::isnan(error)) return INFINITY;
      worst = std::max(worst, error / largest);
    }
  }
  return worst;
}

LoadedExperts::LoadedExperts(Backend& backend, const ExpertsData& data, int first_output,
                             int end_output)
    : backend_(backend), data_(data), first_output_(first_output), end_output_(end_output) {
  for (const ExpertsData::Bank& bank : data.banks) {
    std::vector<Expert> experts;
    experts.reserve(bank.experts.size());
    for (const auto& [gate, up, down] : bank.experts) {
      experts.push_back({load(gate), load(up), load(down)});
    }
    std::unique_ptr<ExpertBank> made = backend.make_expert_bank(std::move(experts));
    banks_.push_back({0, 0, made.get(), load(bank.expert_scales), load(bank.selection_bias)});
    resources_.push_back(std::move(made));
  }
}

int LoadedExperts::count_kept(int num_outputs) const {
  return std::max(0, std::min(num_outputs, end_output_) - first_output_);
}

const Weight* LoadedExperts::load(const ExpertsData::Matrix& matrix, WeightUse use) {
  if (!matrix) return nullptr;
  std::unique_ptr<Weight>& weight = weights_[matrix];
  if (weight) return weight.get();
  if (use == WeightUse::kAdapterA) {
    weight = backend_.make_weight(*matrix, use);
  } else if (const int count = count_kept(matrix->rows); count > 0) {
    weight = backend_.make_weight(rows_of(*matrix, first_output_, count), use);
  }
  return weight.get();
}

const Vector* LoadedExperts::load(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  std::unique_ptr<Vector> made = backend_.make_vector(values);
  const Vector* vector = made.get();
  resources_.push_back(std::move(made));
  return vector;
}

Projection LoadedExperts::load(const ExpertsData::Linear& linear) {
  const Weight* weight = load(linear.weight, WeightUse::kLayer);
  if (weight == nullptr) return {};
  return {weight,
          {.lora_a = load(linear.lora_a, WeightUse::kAdapterA),
           .lora_b = load(linear.lora_b, WeightUse::kAdapterB),
           .scale = linear.scale,
           .gain = load(linear.gain),
           .bias = load(linear.bias),
           .first_output = first_output_}};
}

std::vector<ExpertSegment> LoadedExperts::segments(int begin, int end) const {
  std::vector<ExpertSegment> all;
  for (int row = begin; row < end; ++row) {
    if (row == begin || data_.bank_of_row[row] != data_.bank_of_row[row - 1]) {
      all.emplace_back(banks_[data_.bank_of_row[row]]).begin = row - begin;
    }
    all.back().end = row + 1 - begin;
  }
  return all;
}

std::vector<float> LoadedExperts::run(int begin, int end,
                                      std::function<Tensor(Tensor)> gather) const {
  const ExpertsCase& spec = data_.spec;
  const auto x = backend_.allocate_owned(end - begin, spec.hidden_size);
  const auto logits = backend_.allocate_owned(end - begin, spec.num_experts);
  const auto out = backend_.allocate_owned(end - begin, count_kept(spec.hidden_size));
  backend_.write(rows_in(data_.x, spec.hidden_size, begin, end), x->view());
  backend_.write(rows_in(data_.logits, spec.num_experts, begin, end), logits->view());
  backend_.experts({x->view(), logits->view(), out->view(), spec.router, spec.gating,
                    segments(begin, end), std::move(gather)});
  return backend_.read(out->view());
}

void expect_rows_alone_keep_their_bits(Backend& backend, const ExpertsData& data) {
  const LoadedExperts experts(backend, data);
  const std::vector<float> together = experts.run();
  const int count = data.spec.num_rows;
  for (const auto& [begin, end] :
       {std::pair{0, 1}, {count / 3, count / 3 + 1}, {count / 2, count}, {count, count}}) {
    EXPECT_EQ(bits_in(experts.run(begin, end)),
              bits_in(rows_in(together, data.spec.hidden_size, begin, end)))
        << "rows from " << begin;
  }
}

void expect_shares_keep_their_bits(Backend& backend, const ExpertsData& data) {
  const ExpertsCase& spec = data.spec;
  std::vector<float> gated;
  const std::vector<float> whole =
      LoadedExperts(backend, data).run(0, spec.num_rows, [&](Tensor all) {
        gated = backend.read(all);
        return all;
      });
  ASSERT_EQ(gated.size(), product(spec.num_rows, spec.router.num_picks, spec.intermediate_size));
  // The 16-output shards run past the end of the smaller matrices, and then past the end of all.
  for (int first = 0; first < std::max(spec.hidden_size, spec.intermediate_size) + 16;
       first += 16) {
    int num_gathers = 0;
    const auto gather = [&](Tensor share) {
      ++num_gathers;
      EXPECT_EQ(bits_in(backend.read(share)),
                bits_in(columns_in(gated, spec.intermediate_size, first, first + 16)));
      const Tensor all = backend.allocate(share.rows, spec.intermediate_size);
      backend.write(gated, all);
      return all;
    };
    EXPECT_EQ(
        bits_in(LoadedExperts(backend, data, first, first + 16).run(0, spec.num_rows, gather)),
        bits_in(columns_in(whole, spec.hidden_size, first, first + 16)))
        << "outputs from " << first;
    EXPECT_EQ(num_gathers, 1);
  }
}

void expect_ties_go_to_the_lower_expert_and_nans_pass(Backend& backend) {
  using ::testing::Pointwise;
  // Expert i gives 1 in column i, so a row of the result lists the router's weights.
  ExpertsData data({.num_experts = 4, .hidden_size = 4, .intermediate_size = 4, .num_rows = 3});
  const auto zeros =
      std::make_shared<const CanonicalWeight>(dense_weight(4, 4, std::vector<float>(16)));
  for (int i = 0; i < 4; ++i) {
    data.banks[0].experts[i].fill({zeros});
    data.banks[0].experts[i][2].bias.assign(4, 0);
    data.banks[0].experts[i][2].bias[i] = 1;
  }
  data.bank_of_row = {0, 0, 0};
  data.logits = {0, std::log(3.0F), 0, -INFINITY, 1, 2, NAN, 3, 0, 0, 0, 0};
  const auto expect = [&](const RouterSpec& router, std::vector<float> first,
                          const std::vector<float>& last) {
    data.spec.router = router;
    first.insert(first.end(), 4, NAN);
    first.insert(first.end(), last.begin(), last.end());
    // A few float32 roundings of numbers below 1.
    EXPECT_THAT(LoadedExperts(backend, data).run(),
                Pointwise(::testing::NanSensitiveFloatNear(1e-6F), first));
  };
  expect({2, RouterScore::kSoftmax}, {0.2F, 0.6F, 0, 0}, {0.25F, 0.25F, 0, 0});
  expect({2, RouterScore::kSoftmaxOfPicked}, {0.25F, 0.75F, 0, 0}, {0.5F, 0.5F, 0, 0});
  expect({2, RouterScore::kSigmoid}, {0.5F, 0.75F, 0, 0}, {0.5F, 0.5F, 0, 0});
  expect({2, RouterScore::kSigmoidOfPicked}, {0.4F, 0.6F, 0, 0}, {0.5F, 0.5F, 0, 0});
  expect({4, RouterScore::kSoftmax}, {0.2F, 0.6F, 0.2F, 0}, {0.25F, 0.25F, 0.25F, 0.25F});
  // A tie between groups also goes to the lower index.
  expect({1, RouterScore::kSigmoid, 2, 1}, {0, 0.75F, 0, 0}, {0.5F, 0, 0, 0});
}

}  // namespace graft::test
