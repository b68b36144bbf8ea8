#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "engine/pictures.h"
#include "support/engines.h"
#include "support/properties.h"

// Random requests and settings, for the properties that compare one engine's answers with
// another's.

namespace graft::test {

inline constexpr int kMaxLength = 160;  // more than one span of attention

inline constexpr const char* kLookup =
    R"({"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1, "prompt_lookup_max": 3})";

struct Scene {
  const char* model;
  const char* kv_cache_dtype;
  std::vector<std::string> adapters;
};

// As a test's name.
inline std::string name_of(const Scene& scene) {
  std::string name = scene.model;
  std::ranges::replace_if(
      name, [](char c) { return c == '.' || c == '-'; }, '_');
  return name;
}

// A request, its adapter's folder or nothing, and the pictures to put into its prompt.
struct Job {
  Request request;
  std::filesystem::path adapter;
  std::vector<int> pictures;
};

inline Job any_job(const Scene& scene, bool may_show_pictures = false) {
  // With two kinds of prompt, many share a prefix.
  const bool is_long = *between(0, 5) == 0;
  Job job{make_request(is_long ? *between(110, 140) : *between(1, 36),
                       is_long ? *between(1, 20) : *between(20, 60), *between(0, 1))};
  SamplingParams& sampling = job.request.sampling;
  if (*between(0, 3) == 0) sampling.prompt_logprobs = 2;
  if (*between(0, 1) == 0) {
    sampling.temperature = 0.9F;
    sampling.top_p = 0.9F;
    sampling.repetition_penalty = 1.2F;
    sampling.seed = *between(0, 3);
  }
  const int adapter = *between(-1, static_cast<int>(scene.adapters.size()) - 1);
  if (may_show_pictures && !is_long) {
    job.pictures.resize(*between(0, 2));
    for (int& picture : job.pictures) picture = *between(0, 1);
  }
  if (adapter >= 0) job.adapter = fixture("adapters") / scene.adapters[adapter];
  return job;
}

// What the longest sequence needs, and a few more blocks and recurrent states.
inline std::size_t tight_cache_bytes(EngineOptions options, int num_more_blocks,
                                     int num_more_states) {
  options.max_num_seqs = 1;
  const auto measure = [&](bool caches_prefixes) {
    options.enable_prefix_caching = caches_prefixes;
    return Engine(options).info().kv_cache_bytes;
  };
  const std::size_t with_one_state = measure(false);
  const std::size_t state_bytes = (measure(true) - with_one_state) / 17;
  const std::size_t block_bytes = (with_one_state - state_bytes) / (*options.max_model_len / 16);
  return with_one_state + num_more_blocks * block_bytes + num_more_states * state_bytes;
}

inline EngineOptions any_load_settings(EngineOptions options) {
  options.kv_cache_memory_bytes = tight_cache_bytes(options, *between(0, 2), *between(3, 8));
  options.num_threads = *between(1, 4);
  options.max_num_batched_tokens = *between(0, 1) == 0 ? *between(1, 12) : *between(13, 300);
  options.max_num_seqs = *between(3, 8);
  options.enable_prefix_caching = *between(0, 3) > 0;
  if (*between(0, 1) == 0) options.speculative_config = kLookup;
  if (*between(0, 4) == 0) options.max_loras = *between(1, 2);
  return options;
}

// `engine` is an Engine or an EngineCore.
template <class AnyEngine>
std::vector<Request> requests_of(AnyEngine& engine, const std::vector<Job>& jobs) {
  std::map<std::filesystem::path, std::shared_ptr<const Adapter>> adapters = {{"", nullptr}};
  std::vector<Request> requests;
  for (const Job& job : jobs) {
    auto [entry, is_new] = adapters.try_emplace(job.adapter);
    if (is_new) entry->second = engine.load_adapter(job.adapter, nullptr);
    Request& request = requests.emplace_back(job.request);
    request.adapter = entry->second;
    for (const int picture : job.pictures) insert_picture(engine, picture, request);
  }
  return requests;
}

inline std::vector<Output> run_together(Engine& engine, const std::vector<Job>& jobs) {
  return engine.generate(requests_of(engine, jobs));
}

}  // namespace graft::test
