#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "cache/kv_cache.h"
#include "checkpoint/config.h"
#include "checkpoint/side_configs.h"
#include "layers/classifier_spec.h"
#include "layers/step.h"
#include "modules/module_table.h"

namespace graft {

class Vision;

// A composition of layers. It holds no state: that is in the step's cache.
class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  [[nodiscard]] virtual int vocab_size() const = 0;
  [[nodiscard]] virtual int max_positions() const = 0;
  // Sentences for the log.
  [[nodiscard]] virtual std::vector<std::string> warnings() const = 0;

  // Null if the model takes no images, or was asked not to.
  [[nodiscard]] virtual const Vision* vision() const = 0;
  // Whether an image's tokens attend to each other bidirectionally, so one step must compute all.
  [[nodiscard]] virtual bool has_bidirectional_images() const = 0;
  // Whether the model uses M-RoPE: an image that starts at position s gives its tokens the
  // positions (s, s + row, s + column), and the text after it resumes at s + max(rows, columns).
  [[nodiscard]] virtual bool has_grid_positions() const = 0;

  // Whether each token sees all of its input, so one step must compute all. Such a model has no
  // cache, and no head for logits.
  [[nodiscard]] virtual bool is_bidirectional() const { return false; }
  // 0 if the model does not read Step::token_types.
  [[nodiscard]] virtual int num_token_types() const { return 0; }
  // The pooler declares these layers and runs them.
  [[nodiscard]] virtual ClassifierSpecs classifiers() const = 0;

  // Runs the step's tokens, and returns the final hidden state of its output rows.
  [[nodiscard]] virtual Tensor forward(const Step& step) const = 0;
  // The rows' adapters must agree on the number of tokens.
  [[nodiscard]] virtual Tensor logits(const Rows& /*rows*/, Tensor /*hidden*/) const {
    throw std::logic_error("logits were asked of a model with no head");
  }
};

// What a model is built from, and declares its modules and caches to.
struct ModelParts {
  const Config& config;
  ModuleTable& modules;
  CachePlan& cache_plan;
  const SideConfigs& side_configs;
  bool language_model_only = false;
  std::string mm_processor_kwargs;   // JSON text, or empty
  std::optional<int> max_model_len;  // as the user set it
  bool needs_logits = true;          // if not, the model omits its head
};

using ModelFactory = std::function<std::unique_ptr<Model>(const ModelParts& parts)>;

// The family that the config's model_type names. Throws CheckpointError if graft has none.
ModelFactory find_family(const Config& config);

// Where the decoder's settings are: nested in a multimodal model's config, or else in `config`.
Config decoder_config_of(const Config& config);

}  // namespace graft
