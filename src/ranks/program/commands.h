#pragma once

#include <cstdint>

#include "engine/loading/memory_plan.h"
#include "layers/step.h"
#include "ranks/thrown.h"
#include "ranks/wire.h"
#include "vision/vision.h"

// What rank 0 and the others say to each other, by Peers::Kind:
//
//   kStep     the EngineOptions and the model's identity; the CacheSize; each Command and its data
//   kAdapter  an AdapterId and an optional AdapterSource: it is loaded, or without one dropped
//   kReport   a LoadReport; then an AdapterReport for each load
//
// On GPUs, the messages of Collective::connect_gpus come between the LoadReport and the CacheSize.

namespace graft {

// A loaded adapter has an even id, and id + 1 names its dormant() form. 0 means no adapter.
using AdapterId = std::uint64_t;

enum class Command : std::uint8_t {
  kCopyBlocks,
  kForward,
  kLogits,
  kRunHead,
  kBeginImage,
  kRunImageStage,
  kReleaseCache,
  kAllocateCache
};

// For each segment, its number of rows and its adapter.
using SentRows = std::vector<std::pair<int, AdapterId>>;

// A SequenceSpan that owns its lists instead of viewing them.
struct SentSpan {
  int first_row = 0;
  int num_tokens = 0;
  int first_index = 0;
  std::vector<BlockId> block_table;
  std::vector<TokenRange> images;
};

struct SentStep {
  SentRows rows;
  std::vector<TokenId> tokens;
  std::vector<Position> positions;
  std::vector<std::vector<SentSpan>> sequences;
  std::vector<StateSpan> states;
  std::vector<int> image_rows;
  std::vector<float> image_features;
  std::vector<int> output_indexes;
  SentRows output_rows;
  std::vector<TokenRange> inputs;
  std::vector<TokenId> token_types;
  std::vector<int> tap_depths;
};

struct SentImage {
  std::vector<std::pair<Size, std::vector<std::uint8_t>>> tiles;
  PixelValues values{};
  AdapterId adapter = 0;
};

struct AdapterSource {
  std::filesystem::path folder;
  std::optional<ChannelScales> scales;
  std::vector<MixMember> mix;  // unless empty, it replaces the other two
};

struct LoadReport {
  std::string rank_name;
  std::optional<Thrown> thrown;
  std::string fingerprint;
  std::string instruction_set;
  MemoryFacts facts;
  int num_local_ranks = 0;  // on its machine
  int num_gpus = 0;         // visible to the rank, or 0 if it runs on the CPU
};

struct AdapterReport {
  std::string rank_name;
  std::optional<Thrown> thrown;
  std::string digest;
};

GRAFT_MEMBERS(SentSpan, first_row, num_tokens, first_index, block_table, images)
GRAFT_MEMBERS(SentStep, rows, tokens, positions, sequences, states, image_rows, image_features,
              output_indexes, output_rows, inputs, token_types, tap_depths)
GRAFT_MEMBERS(SentImage, tiles, values, adapter)
GRAFT_MEMBERS(AdapterSource, folder, scales, mix)
GRAFT_MEMBERS(LoadReport, rank_name, thrown, fingerprint, instruction_set, facts, num_local_ranks,
              num_gpus)
GRAFT_MEMBERS(AdapterReport, rank_name, thrown, digest)
GRAFT_MEMBERS(Size, width, height)
GRAFT_MEMBERS(AttentionWindow, window, chunk)
GRAFT_MEMBERS(BlockCopy, group, from, to)
GRAFT_MEMBERS(TokenRange, begin, end)
GRAFT_MEMBERS(StateSpan::Snapshot, num_tokens, slot)
GRAFT_MEMBERS(StateSpan, first_row, num_tokens, from, to, snapshots)
GRAFT_MEMBERS(CacheCosts::Group, attention_window, block_bytes)
GRAFT_MEMBERS(CacheCosts, groups, slot_bytes)
GRAFT_MEMBERS(CacheSize::Group, attention_window, num_blocks)
GRAFT_MEMBERS(CacheSize, groups, num_slots, max_chunk_tokens)
GRAFT_MEMBERS(MemoryFacts, available_bytes, weight_bytes, step_bytes, cache, max_positions,
              max_chunk_tokens)

}  // namespace graft
