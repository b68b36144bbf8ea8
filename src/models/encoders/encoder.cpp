#include "models/encoders/encoder.h"

#include <utility>

#include "layers/rope.h"

namespace graft {
namespace {

std::vector<TokenId> position_ids(const Step& step, std::optional<TokenId> padding_id) {
  std::vector<TokenId> ids(step.tokens.size());
  for (const auto& [begin, end] : step.inputs) {
    TokenId next = padding_id ? *padding_id + 1 : 0;
    for (int row = begin; row < end; ++row) {
      ids[row] = step.tokens[row] == padding_id ? step.tokens[row] : next++;
    }
  }
  return ids;
}

Tensor embed_inputs(const Step& step, const EncoderEmbeddings& embeddings) {
  const Rows& rows = step.rows;
  const Tensor hidden = embeddings.tokens(rows, step.tokens);
  const Arena::Scope temporaries(rows.backend->arena());
  if (const auto& table = embeddings.token_types) {
    rows.backend->add_to(hidden, (*table)(rows, step.token_types));
  }
  Tensor positions;
  if (const auto& table = embeddings.positions) {
    positions = (*table)(rows, position_ids(step, embeddings.padding_id));
  }
  return embeddings.norm.of_sum(rows, hidden, positions);
}

// [heads, 2n + 1], as `adapter` has it.
Tensor bias_by_distance(const RelativeBias& bias, Backend& backend, const LoraAdapter* adapter) {
  Rows distances{&backend};
  distances.append(static_cast<int>(bias.buckets.size()), adapter);
  const Tensor by_distance = bias.table(distances, bias.buckets);
  const Tensor by_head = backend.allocate(by_distance.cols, by_distance.rows);
  backend.transpose_rows(by_distance.split_rows(1), by_distance.rows, by_head.split_rows(1));
  return by_head;
}

class Encoder final : public Model {
 public:
  Encoder(EncoderSpec spec, const Backend& backend) : spec_(std::move(spec)) {
    for (const RopeConfig& rope : spec_.ropes) ropes_.emplace_back(rope, backend);
  }

  [[nodiscard]] int vocab_size() const override { return spec_.embeddings.tokens.module().rows; }
  [[nodiscard]] int max_positions() const override { return spec_.max_positions; }
  [[nodiscard]] std::vector<std::string> warnings() const override {
    std::vector<std::string> all;
    for (const RopeConfig& rope : spec_.ropes) {
      if (!rope.warning.empty()) all.push_back(rope.warning);
    }
    return all;
  }
  [[nodiscard]] const Vision* vision() const override { return nullptr; }
  [[nodiscard]] bool has_bidirectional_images() const override { return false; }
  [[nodiscard]] bool has_grid_positions() const override { return false; }
  [[nodiscard]] bool is_bidirectional() const override { return true; }
  [[nodiscard]] int num_token_types() const override {
    const auto& table = spec_.embeddings.token_types;
    return table ? table->module().rows : 0;
  }
  [[nodiscard]] ClassifierSpecs classifiers() const override { return spec_.classifiers; }

  [[nodiscard]] Tensor forward(const Step& step) const override {
    const auto close_layer = [&](int index, Tensor hidden) {
      if (step.after_layer) step.after_layer(index, hidden);
    };
    Tensor hidden = embed_inputs(step, spec_.embeddings);
    close_layer(-1, hidden);
    const AttentionContext context = context_of(step);
    const int last = static_cast<int>(spec_.layers.size()) - 1;
    for (int index = 0; index < last; ++index) {
      const Arena::Scope temporaries(step.rows.backend->arena());
      const EncoderBlock& layer = spec_.layers[index];
      layer.finish(step.rows, hidden, layer.mix(step.rows, hidden, context));
      close_layer(index, hidden);
    }
    // After the last attention, only the output rows need computing.
    Tensor mixed = spec_.layers[last].mix(step.rows, hidden, context);
    if (step.output_rows.count() < step.rows.count()) {
      hidden = step.keep_output_rows(hidden);
      mixed = step.keep_output_rows(mixed);
    }
    spec_.layers[last].finish(step.output_rows, hidden, mixed);
    close_layer(last, hidden);
    return spec_.final_norm ? spec_.final_norm->of_sum(step.output_rows, hidden, {}) : hidden;
  }

 private:
  [[nodiscard]] AttentionContext context_of(const Step& step) const {
    AttentionContext context;
    for (const Rope& rope : ropes_) context.angles.push_back(rope.angles(step));
    const auto& bias = spec_.relative_bias;
    const auto share_bias = [&](const Segment& a, const Segment& b) {
      return !bias || bias->table.is_same_for(a, b);
    };
    auto input = step.inputs.begin();
    step.rows.for_each_run(share_bias, [&](std::span<const Segment> segments) {
      AttentionContext::Run run{{segments.front().begin, segments.back().end}};
      for (; input != step.inputs.end() && input->end <= run.rows.end; ++input) {
        run.inputs.push_back({input->begin - run.rows.begin, input->end - run.rows.begin});
      }
      if (bias) {
        run.distance_bias = bias_by_distance(*bias, *step.rows.backend, segments.front().adapter);
      }
      context.runs.push_back(std::move(run));
    });
    return context;
  }

  EncoderSpec spec_;
  std::vector<Rope> ropes_;
};

}  // namespace

std::unique_ptr<Model> make_encoder(EncoderSpec spec, ModuleTable& modules) {
  modules.omit_head(spec.embeddings.tokens.module());
  return std::make_unique<Encoder>(std::move(spec), modules.backend());
}

}  // namespace graft
