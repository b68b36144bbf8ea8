#pragma once

#include <span>

#include "engine/activity.h"
#include "graft/engine.h"

namespace graft {

// The implementation behind an Engine: a model in this process, an MPI job, or several such jobs.
// The methods match Engine's of the same names. Outputs go to the Outbox given at construction.
class EngineCore {
 public:
  EngineCore() = default;
  EngineCore(const EngineCore&) = delete;
  EngineCore& operator=(const EngineCore&) = delete;
  virtual ~EngineCore() = default;

  [[nodiscard]] virtual const EngineInfo& info() const = 0;

  virtual std::shared_ptr<const Adapter> load_adapter(const std::filesystem::path& folder,
                                                      const ChannelScales* scales) = 0;
  virtual std::shared_ptr<const Adapter> load_mix(const std::vector<MixMember>& members) = 0;
  virtual std::shared_ptr<const Adapter> write_moved_adapter(
      const std::filesystem::path& folder, const ChannelScales& scales,
      const std::filesystem::path& out, const std::string& base_model_name) = 0;
  virtual ChannelScales fit_channel_scales(const std::filesystem::path& original) = 0;
  virtual std::vector<OriginalPart> original_parts() = 0;
  virtual ChannelScales load_channel_scales(const std::filesystem::path& file) = 0;
  virtual std::shared_ptr<const Image> prepare_image(const Pixels& pixels,
                                                     const std::string& mm_processor_kwargs) = 0;

  // `ids` has one for each choice of each request, in order.
  virtual void submit(std::vector<Request> requests, std::span<const RequestId> ids) = 0;
  virtual void allow_tokens(RequestId id, std::vector<std::uint32_t> mask) = 0;
  virtual void abort(RequestId id) = 0;
  virtual void reset_prefix_cache() = 0;
  virtual void set_activity(Activity activity) = 0;
  virtual void stop() = 0;

  [[nodiscard]] virtual EngineStats stats() const = 0;
  [[nodiscard]] virtual std::optional<std::string> failure() const = 0;
};

}  // namespace graft
