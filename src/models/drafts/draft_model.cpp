#include <utility>

#include "models/drafts/draft_network.h"

namespace graft {
namespace {

class DraftModel final : public DraftNetwork {
 public:
  explicit DraftModel(std::unique_ptr<Model> model) : model_(std::move(model)) {
    shape_ = {.num_embeddings = model_->vocab_size(), .max_positions = model_->max_positions()};
  }

  [[nodiscard]] Tensor forward(const Step& step, Tensor /*state*/) const override {
    return model_->forward(step);
  }
  [[nodiscard]] Tensor logits(const Rows& rows, Tensor state) const override {
    return model_->logits(rows, state);
  }

 private:
  std::unique_ptr<Model> model_;
};

}  // namespace

std::unique_ptr<DraftNetwork> make_draft_model(const ModelParts& parts) {
  std::unique_ptr<Model> model = find_family(parts.config)(parts);
  if (model->is_bidirectional()) {
    parts.config.fail("model_type", "names an encoder. Draft with a model that generates text.",
                      Fault::kUnsupported);
  }
  return std::make_unique<DraftModel>(std::move(model));
}

}  // namespace graft
