#include "models/decoder.h"

#include <algorithm>
#include <utility>

#include "layers/image_features.h"
#include "vision/vision.h"

namespace graft {
namespace {

std::optional<Head> declare_head(ModuleTable& table, const Module& embedding, bool is_tied,
                                 const DecoderSpec& spec) {
  if (!spec.has_head) {
    table.skip_tree("lm_head", "the model is not served to generate");
    table.omit_head(embedding);
    return std::nullopt;
  }
  const bool is_nested = table.ledger().has_module("language_model.lm_head");
  return Head(table.add_head(is_nested ? "language_model.lm_head" : "lm_head", embedding, is_tied,
                             spec.head_use),
              spec.logit_transform);
}

// One head serves for sequences and for tokens. Qwen's reward models have two layers, and GPT-2
// calls the one for tokens "classifier".
HeadSpec find_classifier(const Ledger& ledger) {
  if (ledger.has_module("score.0"))
    return {{"score.0", true, activated_by(Activation::kRelu)}, {"score.2"}};
  return {{ledger.has_module("classifier") ? "classifier" : "score", false}};
}

void add_positions(const Step& step, const Embedding& table, Tensor hidden) {
  const Arena::Scope temporaries(step.rows.backend->arena());
  std::vector<TokenId> indexes(step.positions.size());
  std::ranges::transform(step.positions, indexes.begin(), [](const Position& at) { return at[0]; });
  step.rows.backend->add_to(hidden, table(step.rows, indexes));
}

void offer_to_taps(const Taps& taps, int depth, Tensor hidden) {
  for (int index = 0; index < std::ssize(taps.depths); ++index) {
    if (taps.keep && taps.depths[index] == depth) taps.keep(index, hidden);
  }
}

// The values of a step that have a row for each of its tokens.
struct Stream {
  Tensor hidden;
  Tensor side_inputs;
  std::vector<Tensor> angles;

  void keep_output_rows(const Step& step) {
    hidden = step.keep_output_rows(hidden);
    side_inputs = step.keep_output_rows(side_inputs);
    for (Tensor& tensor : angles) tensor = step.keep_output_rows(tensor);
  }
};

class Decoder final : public Model {
 public:
  Decoder(DecoderSpec spec, const WeightScope& scope, bool is_tied, std::unique_ptr<Vision> vision)
      : spec_(std::move(spec)),
        embed_tokens_(scope / spec_.embedding_name, spec_.vocab_size, spec_.hidden_size,
                      spec_.embedding_norm_eps),
        norm_(scope / spec_.norm_name, spec_.hidden_size, spec_.norm),
        lm_head_(declare_head(*scope.table, embed_tokens_.module(), is_tied, spec_)),
        classifier_(find_classifier(scope.table->ledger())),
        vision_(std::move(vision)) {
    for (const RopeConfig& rope : spec_.ropes) ropes_.emplace_back(rope, scope.table->backend());
    for (int index = 0; index < num_layers(); ++index) {
      if (spec_.layers[index]->writes_cache()) last_writer_ = index;
    }
  }

  [[nodiscard]] int vocab_size() const override { return spec_.vocab_size; }
  [[nodiscard]] int max_positions() const override {
    int most = spec_.max_positions;
    for (const RopeConfig& rope : spec_.ropes) most = std::max(most, rope.max_positions);
    return most;
  }
  [[nodiscard]] std::vector<std::string> warnings() const override {
    std::vector<std::string> all;
    for (const RopeConfig& rope : spec_.ropes) {
      if (!rope.warning.empty()) all.push_back(rope.warning);
    }
    return all;
  }
  [[nodiscard]] const Vision* vision() const override { return vision_.get(); }
  [[nodiscard]] bool has_bidirectional_images() const override {
    return spec_.has_bidirectional_images;
  }
  [[nodiscard]] bool has_grid_positions() const override {
    return !spec_.ropes.empty() && !spec_.ropes.front().axes.empty();
  }

  [[nodiscard]] bool is_bidirectional() const override { return spec_.is_bidirectional; }
  [[nodiscard]] ClassifierSpecs classifiers() const override {
    return {PoolingMode::kLast, classifier_, classifier_};
  }

  [[nodiscard]] Tensor forward(const Step& step) const override {
    Stream stream = embed(step);
    close_layer(step, -1, stream);
    if (has_late_tap(step)) return run_all_rows(step, stream);
    for (int index = 0; index < last_writer_; ++index) {
      run_layer(index, step, stream);
      close_layer(step, index, stream);
    }
    // After the last layer that writes the cache has done so, only the output rows need computing.
    const DecoderLayer& last = *spec_.layers[last_writer_];
    const Tensor mixed = last.mix_output_rows(step, stream.hidden, stream.angles);
    stream.keep_output_rows(step);
    last.finish(step.output_rows, stream.hidden, mixed, stream.side_inputs);
    close_layer(step, last_writer_, stream);
    if (last_writer_ + 1 < num_layers()) {
      const Step rest = step.only_output_rows();
      for (int index = last_writer_ + 1; index < num_layers(); ++index) {
        run_layer(index, rest, stream);
        close_layer(step, index, stream);
      }
    }
    return norm_(step.output_rows, stream.hidden);
  }

  [[nodiscard]] Tensor logits(const Rows& rows, Tensor hidden) const override {
    return lm_head_.value()(rows, hidden);
  }

 private:
  [[nodiscard]] int num_layers() const { return static_cast<int>(spec_.layers.size()); }

  // Whether a tap is at a depth that otherwise only the output rows reach.
  [[nodiscard]] bool has_late_tap(const Step& step) const {
    return std::ranges::any_of(step.taps.depths, [&](int depth) {
      return depth == Taps::kAfterLastNorm || depth > last_writer_;
    });
  }

  [[nodiscard]] Tensor run_all_rows(const Step& step, const Stream& stream) const {
    for (int index = 0; index < num_layers(); ++index) {
      run_layer(index, step, stream);
      close_layer(step, index, stream);
    }
    const Tensor normalized = norm_(step.rows, stream.hidden);
    offer_to_taps(step.taps, Taps::kAfterLastNorm, normalized);
    return step.keep_output_rows(normalized);
  }

  [[nodiscard]] Stream embed(const Step& step) const {
    Backend& backend = *step.rows.backend;
    Stream stream{embed_tokens_(step.rows, step.tokens)};
    if (spec_.embedding_scale) backend.scale(stream.hidden, *spec_.embedding_scale);
    if (spec_.learned_positions) add_positions(step, *spec_.learned_positions, stream.hidden);
    replace_image_embeddings(step, stream.hidden);
    if (spec_.side_inputs) stream.side_inputs = spec_.side_inputs(step, stream.hidden);
    for (const Rope& rope : ropes_) stream.angles.push_back(rope.angles(step));
    if (spec_.query_factor) stream.angles.push_back(query_factors(step));
    return stream;
  }

  [[nodiscard]] Tensor query_factors(const Step& step) const {
    std::vector<float> values(step.positions.size());
    std::ranges::transform(step.positions, values.begin(),
                           [&](const Position& at) { return spec_.query_factor(at[0]); });
    const Tensor factors = step.rows.allocate(1);
    step.rows.backend->write(values, factors);
    return factors;
  }

  void run_layer(int index, const Step& step, const Stream& stream) const {
    const Arena::Scope temporaries(step.rows.backend->arena());
    const DecoderLayer& layer = *spec_.layers[index];
    layer.finish(step.rows, stream.hidden, layer.mix(step, stream.hidden, stream.angles),
                 stream.side_inputs);
  }

  // The embedding is layer -1.
  static void close_layer(const Step& step, int index, const Stream& stream) {
    if (index >= 0) add_deepstack_features(step, index, stream.hidden);
    if (step.after_layer) step.after_layer(index, stream.hidden);
    offer_to_taps(step.taps, index + 1, stream.hidden);
  }

  DecoderSpec spec_;
  std::vector<Rope> ropes_;
  Embedding embed_tokens_;
  Norm norm_;
  std::optional<Head> lm_head_;
  HeadSpec classifier_;
  std::unique_ptr<Vision> vision_;
  int last_writer_ = 0;  // the last layer that writes the cache
};

}  // namespace

std::unique_ptr<Model> make_decoder(DecoderSpec spec, const WeightScope& scope, bool is_tied,
                                    std::unique_ptr<Vision> vision) {
  return std::make_unique<Decoder>(std::move(spec), scope, is_tied, std::move(vision));
}

}  // namespace graft
