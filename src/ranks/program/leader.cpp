#include "ranks/program/leader.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "backend/cpu/instruction_sets.h"
#include "engine/loading/device_choice.h"

namespace graft {
namespace {

using Kind = Peers::Kind;

// Takes one report from each other rank, and then throws what the first of them threw.
template <class Report>
std::vector<Report> collect_reports(const Peers& peers) {
  std::vector<Report> reports;
  for (int rank = 1; rank < peers.size(); ++rank) {
    reports.push_back(Unpacker(peers.receive(rank, Kind::kReport)).next<Report>());
  }
  for (Report& report : reports) {
    if (!report.thrown) continue;
    report.thrown->message = fmt::format("{}: {}", report.rank_name, report.thrown->message);
    report.thrown->rethrow();
  }
  return reports;
}

void require_same_kernels(const LoadReport& report, const EngineInfo& info) {
  if (cpu::round_alike(report.instruction_set, info.instruction_set)) return;
  if (report.num_gpus > 0 || info.device != "cpu") {
    throw gpu_refusal(fmt::format(
        "{}: it runs the {} kernels, and rank 0 the {} ones, which round differently. Give every "
        "rank the same kind of GPU, as with CUDA_VISIBLE_DEVICES, or use --device cpu.",
        report.rank_name, report.instruction_set, info.instruction_set));
  }
  throw OptionError(
      fmt::format("{}: the CPU runs the {} kernels, and that of rank 0 the {} ones, which round "
                  "differently. Pass --no-bf16-rounding.",
                  report.rank_name, report.instruction_set, info.instruction_set));
}

}  // namespace

Leader::Leader(Collective& collective, const EngineOptions& options, const Digest& identity)
    : collective_(collective), peers_(collective.peers()) {
  peers_.send_to_others(Kind::kStep, pack(options, identity));
}

void Leader::agree(const EngineInfo& info, MemoryFacts& facts) {
  for (const LoadReport& report : collect_reports<LoadReport>(peers_)) {
    if (report.fingerprint != info.fingerprint) {
      throw CheckpointError(fmt::format(
          "{}: the model's folder holds another checkpoint than on rank 0. Copy it there again.",
          report.rank_name));
    }
    require_same_kernels(report, info);
    // Rank 0 sends no report, but if it shares a GPU, another rank on its machine reports that.
    if (report.num_gpus > 0 && report.num_gpus < report.num_local_ranks) {
      gpu_warning_ = fmt::format(
          "{}: {} ranks share {} of the machine's GPUs, which is slower than one rank for each and "
          "adds no memory. Lower --tensor-parallel-size, or check CUDA_VISIBLE_DEVICES.",
          report.rank_name, report.num_local_ranks, report.num_gpus);
    }
    facts.available_bytes = std::min(facts.available_bytes, report.facts.available_bytes);
    facts.weight_bytes = std::max(facts.weight_bytes, report.facts.weight_bytes);
    facts.step_bytes = std::max(facts.step_bytes, report.facts.step_bytes);
    for (std::size_t i = 0; i < facts.cache.groups.size(); ++i) {
      std::size_t& bytes = facts.cache.groups[i].block_bytes;
      bytes = std::max(bytes, report.facts.cache.groups.at(i).block_bytes);
    }
  }
  if (info.device != "cpu") gpu_note_ = collective_.connect_gpus(!gpu_warning_);
}

EngineInfo Leader::describe_job(EngineInfo info) const {
  if (peers_.size() > 1) {
    info.notes.push_back(
        fmt::format("{} ranks share the model, {} of them on this machine. Threads and memory are "
                    "given for one.",
                    peers_.size(), peers_.local_size()));
  } else if (info.num_gpus > 0 && info.num_gpus < peers_.seat().count) {
    info.warnings.push_back(fmt::format(
        "{} replicas share {} of the machine's GPUs, which is slower than one replica for each. "
        "Lower --data-parallel-size, or check CUDA_VISIBLE_DEVICES.",
        peers_.seat().count, info.num_gpus));
  }
  if (gpu_note_) info.notes.push_back(*gpu_note_);
  if (gpu_warning_) info.warnings.push_back(*gpu_warning_);
  return info;
}

void Leader::make_cache(const CacheSize& size) { peers_.send_to_others(Kind::kStep, pack(size)); }

void Leader::release_cache() { peers_.send_to_others(Kind::kStep, pack(Command::kReleaseCache)); }

void Leader::allocate_cache() { peers_.send_to_others(Kind::kStep, pack(Command::kAllocateCache)); }

void Leader::copy_blocks(const std::vector<BlockCopy>& copies) {
  peers_.send_to_others(Kind::kStep, pack(Command::kCopyBlocks, copies));
}

void Leader::forward(const Step& step) {
  SentStep sent{.rows = to_send(step.rows),
                .tokens = step.tokens,
                .positions = step.positions,
                .states = step.states,
                .image_rows = step.image_rows,
                .output_indexes = step.output_indexes,
                .output_rows = to_send(step.output_rows),
                .inputs = step.inputs,
                .token_types = step.token_types,
                .tap_depths = step.taps.depths};
  if (!step.image_rows.empty()) sent.image_features = step.rows.backend->read(step.image_features);
  for (const std::vector<SequenceSpan>& group : step.sequences) {
    std::vector<SentSpan>& spans = sent.sequences.emplace_back();
    for (const SequenceSpan& span : group) {
      spans.push_back({span.first_row,
                       span.num_tokens,
                       span.first_index,
                       {span.block_table.begin(), span.block_table.end()},
                       {span.images.begin(), span.images.end()}});
    }
  }
  peers_.send_to_others(Kind::kStep, pack(Command::kForward, sent));
}

void Leader::logits(const Rows& rows, int first_row) {
  peers_.send_to_others(Kind::kStep, pack(Command::kLogits, to_send(rows), first_row));
}

void Leader::run_head(const LoraAdapter* adapter, Task task, const std::vector<float>& states,
                      int num_rows) {
  peers_.send_to_others(Kind::kStep,
                        pack(Command::kRunHead, id_of(adapter), task, states, num_rows));
}

void Leader::begin_image(const TiledImage& image, const LoraAdapter* adapter) {
  SentImage sent{{}, image.values(), id_of(adapter)};
  for (const Bitmap& tile : image.tiles()) sent.tiles.emplace_back(tile.size, tile.rgb);
  peers_.send_to_others(Kind::kStep, pack(Command::kBeginImage, sent));
}

void Leader::run_image_stage() {
  peers_.send_to_others(Kind::kStep, pack(Command::kRunImageStage));
}

std::shared_ptr<const Adapter> Leader::share(std::shared_ptr<const Adapter> own,
                                             const AdapterSource& source) {
  const std::lock_guard one_at_a_time(load_mutex_);
  const AdapterId id = last_id_ += 2;
  const auto* adapter = static_cast<const LoraAdapter*>(own.get());
  std::shared_ptr<const Adapter> shared(
      adapter, [this, id, own = std::move(own)](const Adapter* /*adapter*/) mutable {
        drop(id);
        own.reset();
      });
  peers_.send_to_others(Kind::kAdapter, pack(id, std::optional(source)));
  for (const AdapterReport& report : collect_reports<AdapterReport>(peers_)) {
    if (report.digest == adapter->info().digest) continue;
    throw AdapterError(fmt::format(
        "{}: {} holds another adapter than on rank 0. Copy it there again, and let nothing write "
        "to it while it loads.",
        report.rank_name, source.mix.empty() ? source.folder.string() : "a folder of the mix"));
  }
  const std::lock_guard lock(ids_mutex_);
  ids_[adapter] = id;
  if (adapter->dormant() != nullptr) ids_[adapter->dormant()] = id + 1;
  return shared;
}

void Leader::drop(AdapterId id) {
  {
    const std::lock_guard lock(ids_mutex_);
    std::erase_if(ids_, [&](const auto& entry) { return entry.second / 2 == id / 2; });
  }
  peers_.send_to_others(Kind::kAdapter, pack(id, std::optional<AdapterSource>()));
}

AdapterId Leader::id_of(const LoraAdapter* adapter) const {
  const std::lock_guard lock(ids_mutex_);
  return adapter == nullptr ? 0 : ids_.at(adapter);
}

SentRows Leader::to_send(const Rows& rows) const {
  SentRows sent;
  for (const Segment& segment : rows.segments) {
    sent.emplace_back(segment.end - segment.begin, id_of(segment.adapter));
  }
  return sent;
}

}  // namespace graft
