#include "engine/pooling/input_queue.h"

#include "lora/lora_adapter.h"
#include "pooling/pooling_cases.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;

class InputQueueTest : public ::testing::Test {
 protected:
  // Ids count from 1. `adapters` has a letter for each input, where '-' is none.
  void submit(InputQueue& queue, const std::vector<int>& lengths, std::string_view adapters = "",
              int priority = 0) {
    const RequestId first = next_id_;
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      auto input = std::make_unique<Sequence>(
          Sequence{.id = next_id_++, .submission_id = first, .priority = priority});
      input->tokens.resize(lengths[i]);
      if (!adapters.empty() && adapters[i] != '-') input->adapter = adapter_called(adapters[i]);
      queue.add(std::move(input));
    }
  }

  static std::vector<RequestId> step_of(InputQueue& queue) {
    std::vector<RequestId> ids;
    for (const auto& input : queue.take_step()) ids.push_back(input->id);
    return ids;
  }

 private:
  std::shared_ptr<const LoraAdapter> adapter_called(char letter) {
    if (!engine_) engine_.emplace(options_for("qwen3"));
    auto& adapter = adapters_[letter];
    if (!adapter) adapter = engine_->load_adapter(fixture("adapters/qwen3-r4"));
    return std::dynamic_pointer_cast<const LoraAdapter>(adapter);
  }

  RequestId next_id_ = 1;
  std::optional<Engine> engine_;
  std::map<char, std::shared_ptr<const Adapter>> adapters_;
};

TEST_F(InputQueueTest, LaterInputsFillTheRoomThatTheNextOneWouldOverflow) {
  InputQueue queue({8, 100});
  submit(queue, {60, 50, 30, 20, 10, 300, 5});
  EXPECT_THAT(step_of(queue), ElementsAre(1, 3, 5));
  EXPECT_THAT(step_of(queue), ElementsAre(2, 4, 7));
  EXPECT_THAT(step_of(queue), ElementsAre(6));
  EXPECT_THAT(step_of(queue), ElementsAre());
}

TEST_F(InputQueueTest, InputsWithTheFirstOnesAdapterJoinIt) {
  InputQueue queue({8, 100});
  submit(queue, std::vector(7, 30), "ab-ab-a");
  EXPECT_THAT(step_of(queue), ElementsAre(1, 4, 7));
  EXPECT_THAT(step_of(queue), ElementsAre(2, 5, 3));
}

TEST_F(InputQueueTest, KeepsToTheLimitsOnInputsAndAdapters) {
  InputQueue queue({3, 100, 1});
  submit(queue, std::vector(6, 1), "ab---c");
  EXPECT_THAT(step_of(queue), ElementsAre(1, 3, 4));
  EXPECT_THAT(step_of(queue), ElementsAre(2, 5));
}

TEST_F(InputQueueTest, AQueryAndALargeBatchTakeTurns) {
  InputQueue queue({8, 100});
  submit(queue, std::vector(1000, 100));
  for (RequestId turn = 1; turn < 10; ++turn) {
    EXPECT_THAT(step_of(queue), ElementsAre(turn));
    if (turn > 1) {
      EXPECT_THAT(step_of(queue), ElementsAre(999 + turn));
    }
    submit(queue, {100});
  }
}

TEST_F(InputQueueTest, PriorityComesBeforeSharingAnAdapter) {
  InputQueue queue({2, 100});
  submit(queue, {1, 1}, "aa", 1);
  submit(queue, {1, 1}, "ab", 0);
  EXPECT_THAT(step_of(queue), ElementsAre(3, 4));
}

}  // namespace
}  // namespace graft::test
