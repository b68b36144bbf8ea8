#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "engine/followers.h"
#include "ranks/program/collective.h"
#include "ranks/program/commands.h"

namespace graft {

// Runs on rank 0, and sends commands and adapters to the other ranks.
class Leader final : public Followers {
 public:
  // Tells the other ranks to start loading the model.
  Leader(Collective& collective, const EngineOptions& options, const Digest& identity);

  void agree(const EngineInfo& info, MemoryFacts& facts) override;
  void make_cache(const CacheSize& size) override;
  void release_cache() override;
  void allocate_cache() override;
  void copy_blocks(const std::vector<BlockCopy>& copies) override;
  void forward(const Step& step) override;
  void logits(const Rows& rows, int first_row) override;
  void run_head(const LoraAdapter* adapter, Task task, const std::vector<float>& states,
                int num_rows) override;
  void begin_image(const TiledImage& image, const LoraAdapter* adapter) override;
  void run_image_stage() override;

  // Makes the other ranks load `source`, which rank 0 has loaded as `own`, and keep it while the
  // returned pointer lives. If any rank fails, none keeps the adapter. Thread-safe.
  std::shared_ptr<const Adapter> share(std::shared_ptr<const Adapter> own,
                                       const AdapterSource& source);

  // Adds the job's notes and warnings to `info`. Call after agree().
  [[nodiscard]] EngineInfo describe_job(EngineInfo info) const;

 private:
  void drop(AdapterId id);
  [[nodiscard]] AdapterId id_of(const LoraAdapter* adapter) const;
  [[nodiscard]] SentRows to_send(const Rows& rows) const;

  Collective& collective_;
  const Peers& peers_;
  std::optional<std::string> gpu_note_;
  std::optional<std::string> gpu_warning_;
  std::mutex load_mutex_;  // guards last_id_ and the receiving of AdapterReports
  AdapterId last_id_ = 0;
  mutable std::mutex ids_mutex_;
  std::map<const LoraAdapter*, AdapterId> ids_;
};

}  // namespace graft
