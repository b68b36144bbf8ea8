#include "engine/images/feature_supply.h"

#include <algorithm>
#include <utility>

namespace graft {
namespace {

PlacedImage* next_image(Sequence* sequence) {
  return sequence->images.advance_to(sequence->num_computed);
}

void give(Sequence* sequence, std::shared_ptr<const OwnedTensor> features) {
  next_image(sequence)->features = std::move(features);
  sequence->was_skipped = true;
}

}  // namespace

bool FeatureSupply::work_for(std::span<Sequence* const> running) {
  bool has_given = false;
  std::vector<Sequence*> lacking;
  for (Sequence* sequence : running) {
    const PlacedImage* image = next_image(sequence);
    if (image == nullptr || image->features) continue;
    if (Features features = recall(image->key)) {
      give(sequence, std::move(features));
      has_given = true;
    } else {
      lacking.push_back(sequence);
    }
  }
  if (lacking.empty()) {
    job_.reset();
    return has_given;
  }
  run_stage(lacking);
  return true;
}

// Continues encoding the current image if a sequence still needs it. Otherwise starts on the image
// that the first of `lacking` needs.
void FeatureSupply::run_stage(std::span<Sequence* const> lacking) {
  const auto awaits_job = [&](Sequence* sequence) {
    return next_image(sequence)->key == job_->key;
  };
  if (!job_ || std::ranges::none_of(lacking, awaits_job)) {
    Sequence* first = lacking.front();
    const PlacedImage& image = *next_image(first);
    const LoraAdapter* adapter = first->adapter_at(image.begin());
    job_ = Job{image.key, first->adapter, ImageEncoder(*vision_, image.image, adapter)};
    if (followers_ != nullptr) followers_->begin_image(*image.image, adapter);
  }
  job_->awaited_by.clear();
  for (Sequence* sequence : lacking) {
    if (awaits_job(sequence)) job_->awaited_by.push_back(sequence->id);
  }
  const bool takes_whole_tiles = backend_.traits().is_asynchronous;
  do {
    if (followers_ != nullptr) followers_->run_image_stage();
    job_->encoder.run_stage(backend_);
  } while (takes_whole_tiles && !job_->encoder.is_between_tiles());
  backend_.submit();
  if (!job_->encoder.is_done()) return;

  const Features features = job_->encoder.take_features();
  for (Sequence* sequence : lacking) {
    if (awaits_job(sequence)) give(sequence, features);
  }
  if (keeps_recent_) remember(job_->key, features);
  job_.reset();
}

std::vector<RequestId> FeatureSupply::cancel() {
  return job_ ? std::exchange(job_, std::nullopt)->awaited_by : std::vector<RequestId>();
}

void FeatureSupply::forget(const PromptImages& images) {
  recent_.remove_if([&](const auto& recent) {
    return std::ranges::count(images.placed, recent.first, &PlacedImage::key) > 0;
  });
}

FeatureSupply::Features FeatureSupply::recall(const Digest& key) {
  const auto found =
      std::ranges::find_if(recent_, [&](const auto& recent) { return recent.first == key; });
  if (found == recent_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found);
  return found->second;
}

void FeatureSupply::remember(const Digest& key, Features features) {
  std::size_t total_bytes = 0;
  const auto first_over = std::ranges::find_if(recent_, [&](const auto& recent) {
    total_bytes += recent.second->size_bytes();
    return total_bytes + features->size_bytes() > kRecentBytes;
  });
  recent_.erase(first_over, recent_.end());
  recent_.emplace_front(key, std::move(features));
}

}  // namespace graft
