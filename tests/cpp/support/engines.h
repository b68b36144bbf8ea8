#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "graft/engine.h"
#include "support/files.h"

namespace graft::test {

inline EngineOptions options_for(const std::filesystem::path& model) {
  return {.model = model.is_absolute() ? model : fixture("models") / model, .num_threads = 1};
}

// A greedy request with logprobs, whose prompt depends on `variant` from its first token on.
inline Request make_request(int prompt_length, int max_tokens, int variant = 0) {
  Request request{
      .sampling = {.max_tokens = max_tokens, .temperature = 0, .ignore_eos = true, .logprobs = 3}};
  for (int i = 0; i < prompt_length; ++i)
    request.prompt_token_ids.push_back(5 + (i * 7 + variant * 13) % 200);
  return request;
}

// The request alone on a fresh engine with no prefix cache. `adapter` is a folder, or empty.
inline Output run_cold(EngineOptions options, Request request,
                       const std::filesystem::path& adapter = {}) {
  options.enable_prefix_caching = false;
  Engine engine(options);
  request.adapter = adapter.empty() ? nullptr : engine.load_adapter(adapter);
  return engine.generate({request}).front();
}

// Whether two requests ran to their ends with the same tokens and logprobs, to the last bit.
inline bool same_answer(const Output& a, const Output& b) {
  return !a.token_ids.empty() && a.token_ids == b.token_ids && a.logprobs == b.logprobs &&
         a.prompt_logprobs == b.prompt_logprobs && a.finish_reason == b.finish_reason;
}

}  // namespace graft::test
