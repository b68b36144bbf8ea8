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

struct Guess {
  TokenId token = 0;
  double chance = 0.0;  // that this and the guesses before it are all right
};

// Guesses that a sequence goes on as it did where its last tokens stood before, and learns how
// often that is right. It learns from every token, so a guess need not be tried to count.
class PromptLookup {
 public:
  explicit PromptLookup(const LookupSettings& settings) : settings_(settings) {}

  // The next tokens, if any can be guessed. `tokens` must extend those of the previous call, and
  // the work is in proportion to the new ones.
  std::vector<Guess> guess(std::span<const TokenId> tokens);

 private:
  // The `length` tokens before `source` are the sequence's last. There is none if that is 0.
  struct Match {
    int source = 0;
    int length = 0;
  };

  void follow(std::span<const TokenId> tokens);
  void index(std::span<const TokenId> tokens);
  [[nodiscard]] Match search(std::span<const TokenId> tokens) const;
  double& chance_after(int length);

  LookupSettings settings_;
  Match match_;
  // A place is a number of tokens. These chain the places that end in the same shortest n-gram.
  std::unordered_map<std::uint64_t, int> latest_;  // by the n-gram's hash
  std::vector<int> earlier_ = {0};                 // by place; 0 ends a chain
  // That the next token extends a match of 1, 2 to 3, 4 to 7, 8 to 15, or more tokens.
  std::array<double, 5> chances_ = {0.3, 0.45, 0.65, 0.8, 0.9};
};

}  // namespace graft
