#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/speculation/step_time.h"

namespace graft {

// Decides when a draft network runs, for which sequences and how deep. It reads no clock: it is
// told what each step and pass took, and which draft tokens were accepted.
//
// Costs are measured against a plain decode step of as many sequences, which is timed again every
// few steps. Sequences get drafts while the expected tokens per second exceed that step's.
//
// Everything else is paid from a balance: the seconds that drafts have saved or lost, plus
// kAllowance of all decoding time. A probe, which drafts for sequences that are not expected to
// gain, waits until the balance covers it. The network's prefill is an investment, which is made if
// the rest of the answer should repay it, and only while the debt is small.
class DraftPolicy {
 public:
  static constexpr double kAllowance = 0.015;

  // Requests whose drafts are accepted about equally often, such as one adapter's greedy ones.
  using Kind = std::uint64_t;

  struct Candidate {
    Kind kind = 0;
    int num_behind = 0;  // tokens that the network must catch up on before it can draft
    int num_left = 0;    // tokens that the sequence is expected to generate yet
  };

  struct Plan {
    std::vector<int> chosen;  // ascending indexes of candidates
    int max_depth = 0;
    double speedup = 1.0;  // expected
    int num_sequences = 0;
  };

  // The first estimates of costs come from `size_ratio`, the weight bytes that a pass reads over
  // those of a step, and from BackendTraits::rows_per_weight_read.
  DraftPolicy(int max_depth, double size_ratio, int rows_per_weight_read)
      : max_depth_(max_depth),
        size_ratio_(size_ratio),
        rows_per_weight_read_(rows_per_weight_read) {}

  // For a step that decodes `num_sequences` and has no prompt in it.
  Plan plan(int num_sequences, std::span<const Candidate> candidates);
  // Whether another pass pays, if it is expected to add `num_tokens` accepted tokens to the drafts
  // of `num_rows` sequences.
  [[nodiscard]] bool pays_to_go_on(const Plan& plan, double num_tokens, int num_rows) const;
  // Whether a new investment may be made.
  [[nodiscard]] bool is_solvent() const;

  // The probability that a token is accepted if those before it are: any token, or one to which the
  // network gave the probability `confidence`.
  [[nodiscard]] double acceptance(Kind kind) const;
  [[nodiscard]] double acceptance(Kind kind, double confidence) const;

  void record_passes(int num_sequences, int num_passes, double seconds);
  void record_catch_up(int num_tokens, double seconds);
  void charge(double seconds) { balance_seconds_ -= seconds; }
  // For each verified token up to the first that was rejected, and then for its step.
  void record_token(Kind kind, double confidence, bool is_accepted);
  void record_step(const StepTime& time);

 private:
  // A mean of about the last `window` samples, in which the first guess counts as `weight` of them.
  struct Average {
    double value = 0.0;
    double weight = 1.0;

    void add(double sample, double window);
  };

  struct Acceptance {
    Average overall;
    std::array<Average, 4> by_confidence;
  };

  // The costs at one number of sequences. A pass and a verified row are in plain steps.
  struct Load {
    std::deque<double> plain_samples;
    double plain_seconds = 0.0;  // their median
    std::int64_t due_step = 0;   // when to take the next sample
    Average pass_cost;
    Average row_cost;
  };

  Load& load_at(int num_sequences);
  [[nodiscard]] const Acceptance& acceptance_of(Kind kind) const;
  [[nodiscard]] double catch_up_seconds(const Plan& plan, const Candidate& candidate) const;
  void estimate_speedup(Plan& plan, std::span<const Candidate> candidates) const;
  void drop_bad_investments(Plan& plan, std::span<const Candidate> candidates) const;
  void add_probes(Plan& plan, std::span<const Candidate> candidates);
  void record_plain(Load& load, double seconds);
  void record_verification(Load& load, const StepTime& time);

  int max_depth_;
  double size_ratio_;
  int rows_per_weight_read_;
  std::unordered_map<int, Load> loads_;
  std::unordered_map<Kind, Acceptance> acceptances_;
  // Over all kinds. It is the first guess for a new one.
  Acceptance usual_ = {{0.7, 8}, {{{0.3, 8}, {0.5, 8}, {0.75, 8}, {0.9, 8}}}};
  Average catch_up_seconds_per_token_ = {0.0, 0.0};
  double balance_seconds_ = 0.0;
  double latest_plain_seconds_ = 0.0;
  int num_accepted_ = 0;  // in the step that is being recorded
  std::int64_t step_ = 0;
  std::int64_t next_probe_step_ = 0;
  int num_probe_steps_left_ = 0;
};

}  // namespace graft
