#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "graft/request.h"

namespace graft {

// What --speculative-config asks for. vLLM's defaults, where it has one.
struct LookupSettings {
  int num_speculative_tokens = 5;
  int prompt_lookup_min = 5;
  int prompt_lookup_max = 5;
};

struct DraftToken {
  TokenId token = 0;
  double acceptance = 0.0;  // probability that this and all earlier draft tokens are accepted
};

// N-gram speculation: finds an earlier occurrence of a sequence's last tokens, and drafts the
// tokens that followed it. Acceptance probabilities are learned from every generated token, whether
// or not a draft was run for it.
class PromptLookup {
 public:
  explicit PromptLookup(const LookupSettings& settings) : settings_(settings) {}

  // Returns the draft, which is empty without a match. `tokens` must extend those of the previous
  // call, and the cost is proportional to the number of new tokens.
  std::vector<DraftToken> propose(std::span<const TokenId> tokens);

 private:
  // tokens[source - length, source) equals the last `length` tokens. Length 0 means no match.
  struct Match {
    int source = 0;
    int length = 0;
  };

  void follow(std::span<const TokenId> tokens);
  void index(std::span<const TokenId> tokens);
  [[nodiscard]] Match search(std::span<const TokenId> tokens) const;
  double& acceptance_after(int length);

  LookupSettings settings_;
  Match match_;
  // A hash-chain index of the n-grams of prompt_lookup_min tokens. Position p stands for the n-gram
  // that ends just before tokens[p].
  std::unordered_map<std::uint64_t, int> latest_;  // n-gram hash -> its latest position
  std::vector<int> earlier_ = {0};                 // position -> the n-gram's previous one, or 0
  // The probability that the next token extends a match of length 1, 2-3, 4-7, 8-15, or 16 and up.
  std::array<double, 5> acceptances_ = {0.3, 0.45, 0.65, 0.8, 0.9};
};

}  // namespace graft
