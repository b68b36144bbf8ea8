#include "replicas/copies.h"

#include <span>

#include "base/messages.h"
#include "graft/errors.h"

namespace graft {
namespace {

// max_tokens is often just the model's limit, and says little beyond a typical reply's length.
constexpr int kTypicalOutputTokens = 256;

template <class Base>
const Copies<Base>& copies_of(const std::shared_ptr<const Base>& object) {
  return static_cast<const Copies<Base>&>(*object);
}

template <class Base>
void require_own(const Base* object, const Digest& engine, const char* refusal) {
  const auto* copies = dynamic_cast<const Copies<Base>*>(object);
  if (copies == nullptr || copies->engine() != engine) throw RequestError(refusal);
}

std::vector<std::uint64_t> block_keys_of(const Request& request, const Digest& adapter,
                                         int block_size, std::optional<TokenId> image_token_id) {
  std::vector<std::uint64_t> keys;
  Digest key = adapter.with_text(request.cache_salt);
  auto image = request.images.begin();
  std::ptrdiff_t num_image_tokens = 0;  // seen, less those of the images before `image`
  for (std::span rest = request.prompt_token_ids; std::ssize(rest) >= block_size;
       rest = rest.subspan(block_size)) {
    const auto block = rest.first(block_size);
    key = key.with_bytes(std::as_bytes(block));
    if (image != request.images.end()) {
      num_image_tokens += std::ranges::count(block, image_token_id.value_or(-1));
    }
    for (; image != request.images.end() && num_image_tokens > 0; ++image) {
      key = key.with_value(copies_of(*image).content());
      num_image_tokens -= (*image)->info().num_tokens;
    }
    keys.push_back(key.low);
  }
  return keys;
}

}  // namespace

void require_own_copies(const Request& request, const Digest& engine) {
  if (request.adapter) require_own(request.adapter.get(), engine, kForeignAdapter);
  for (const auto& image : request.images) require_own(image.get(), engine, kForeignImage);
}

Request request_for(int replica, Request request) {
  // Each is copied first, as the assignment may destroy the Copies.
  if (request.adapter) request.adapter = std::shared_ptr(copies_of(request.adapter).on(replica));
  for (auto& image : request.images) image = std::shared_ptr(copies_of(image).on(replica));
  return request;
}

Demand demand_of(const Request& request, int block_size, std::optional<TokenId> image_token_id) {
  const SamplingParams& sampling =
      request.shared_sampling ? *request.shared_sampling : request.sampling;
  const bool generates = request.task == Task::kGenerate && !request.classify;
  const std::int64_t num_each =
      generates ? std::clamp(sampling.max_tokens, 1, kTypicalOutputTokens) : 1;
  const Digest adapter = request.adapter ? copies_of(request.adapter).content() : Digest();
  Demand demand{.num_prompt_tokens = static_cast<int>(request.prompt_token_ids.size()),
                .num_output_tokens = num_each * request.num_choices,
                .adapter = adapter.low,
                .replica = request.replica};
  if (block_size > 0 && !(generates && sampling.prompt_logprobs)) {
    demand.block_keys =
        block_keys_of(request, adapter, block_size,
                      request.image_token_id ? request.image_token_id : image_token_id);
  }
  return demand;
}

}  // namespace graft
