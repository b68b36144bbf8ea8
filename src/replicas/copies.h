#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/digest.h"
#include "graft/request.h"
#include "replicas/router.h"

namespace graft {

// An Adapter or an Image as a copy on each replica. That of a replica that was lost is null.
template <class Base>
class Copies final : public Base {
 public:
  // `content` is equal for those that share cached prefixes. At least one copy must be set.
  Copies(std::vector<std::shared_ptr<const Base>> copies, const Digest& engine,
         const Digest& content)
      : copies_(std::move(copies)),
        first_(**std::ranges::find_if(copies_, [](const auto& copy) { return copy != nullptr; })),
        engine_(engine),
        content_(content) {}

  [[nodiscard]] decltype(std::declval<const Base&>().info()) info() const override {
    return first_.info();
  }
  [[nodiscard]] const std::shared_ptr<const Base>& on(int replica) const {
    return copies_[replica];
  }
  [[nodiscard]] const Digest& engine() const { return engine_; }
  [[nodiscard]] const Digest& content() const { return content_; }

 private:
  std::vector<std::shared_ptr<const Base>> copies_;
  const Base& first_;
  Digest engine_;
  Digest content_;
};

// Throws RequestError unless the request's adapter and images are Copies that `engine` made. The
// other functions require that.
void require_own_copies(const Request& request, const Digest& engine);

// The request with the replica's own adapter and images.
Request request_for(int replica, Request request);

// A `block_size` of 0 stands for no prefix cache. `image_token_id` is the model's, if it has one.
Demand demand_of(const Request& request, int block_size, std::optional<TokenId> image_token_id);

}  // namespace graft
