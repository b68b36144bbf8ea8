#include <algorithm>

#include "engine/images/feature_supply.h"
#include "engine/loading/loaded_model.h"
#include "engine/pictures.h"
#include "support/engines.h"

namespace graft::test {
namespace {

class RecurrentStates : public ::testing::TestWithParam<std::string> {
 protected:
  static EngineOptions one_at_a_time() {
    EngineOptions options = options_for(GetParam());
    options.max_num_seqs = 1;
    return options;
  }

  // Returns the output of a request, which must equal that of a fresh engine.
  Output run_checked(const Request& request) {
    Output output = engine_.generate({request}).front();
    EXPECT_TRUE(same_answer(output, run_cold(one_at_a_time(), request)));
    return output;
  }

  Engine engine_{one_at_a_time()};
};

TEST_P(RecurrentStates, AOneTokenPromptFindsNothingOfTheSlotsLastOwner) {
  run_checked(make_request(100, 20));
  run_checked(make_request(1, 20, 1));
}

TEST_P(RecurrentStates, ASecondTurnResumesFromASnapshotWhetherItExtendsOrEdits) {
  Request request = make_request(60, 40);
  std::vector<TokenId>& prompt = request.prompt_token_ids;
  std::ranges::copy(run_checked(request).token_ids, std::back_inserter(prompt));
  prompt.push_back(9);
  const std::uint64_t before = engine_.stats().num_computed_tokens;
  EXPECT_EQ(run_checked(request).num_cached_tokens, 96);
  EXPECT_EQ(engine_.stats().num_computed_tokens - before, 101 - 96 + 39);

  prompt[70] += 1;
  EXPECT_EQ(run_checked(request).num_cached_tokens, 48);
  prompt[40] += 1;
  EXPECT_EQ(run_checked(request).num_cached_tokens, 0);
  prompt[40] += 1;
  EXPECT_EQ(run_checked(request).num_cached_tokens, 32);
}

TEST_P(RecurrentStates, ANanFailsAloneAndWhatItLeavesInSlotsAndBlocksIsNeverRead) {
  const TempFolder folder("adapters/" + GetParam() + "-all");
  folder.patch_json("adapter_config.json", R"({"lora_alpha": 1e30})");
  Request bad = make_request(90, 4);
  bad.adapter = engine_.load_adapter(folder.path());
  for (const int length : {1, 2, 17, 90}) {
    const Output failed = engine_.generate({bad}).front();
    EXPECT_THAT(failed.error, ::testing::HasSubstr("NaN"));
    EXPECT_EQ(failed.num_cached_tokens, 0);
    run_checked(make_request(length, 20));
  }
  Engine batching(options_for(GetParam()));
  bad.adapter = batching.load_adapter(folder.path());
  const auto outputs = batching.generate({bad, make_request(90, 4)});
  EXPECT_EQ(outputs[0].finish_reason, FinishReason::kError);
  EXPECT_TRUE(same_answer(outputs[1], run_checked(make_request(90, 4))));
}

INSTANTIATE_TEST_SUITE_P(Of, RecurrentStates,
                         ::testing::Values("qwen3.5-text", "granite-hybrid-dense", "lfm2"),
                         [](const auto& model) {
                           std::string name = model.param;
                           std::erase_if(name, [](char c) { return c == '.' || c == '-'; });
                           return name;
                         });

class Images : public ::testing::Test {
 protected:
  [[nodiscard]] Request about(int picture) const {
    Request request = make_request(10, 4);
    insert_picture(engine_, picture, request);
    request.prompt_token_ids.resize(60, 7);
    return request;
  }
  Output run(const Request& request) { return engine_.generate({request}).front(); }

  Engine engine_{options_for("qwen3.5")};
};

TEST_F(Images, TheCacheTellsPicturesAndAdaptersApart) {
  const Output first = run(about(0));
  Request adapted = about(0);
  adapted.adapter = engine_.load_adapter(fixture("adapters/qwen3.5-all"));
  Request text = about(0);
  text.images.clear();
  for (const Request& other : {about(1), adapted, text}) {
    const Output output = run(other);
    EXPECT_EQ(output.num_cached_tokens, 0);
    EXPECT_FALSE(same_answer(output, first));
  }
  const Output again = run(about(0));
  EXPECT_EQ(again.num_cached_tokens, 48);
  EXPECT_TRUE(same_answer(again, first));
}

TEST_F(Images, TokensThatDoNotMatchThePicturesAreRefused) {
  const auto refuses = [&](const char* words, const auto& edit) {
    Request request = about(0);
    edit(request);
    EXPECT_THAT([&] { run(request); }, throws_with<RequestError>("images", words));
  };
  refuses("one marker for each", [](Request& r) { r.prompt_token_ids[9] = 7; });
  refuses("one marker for each", [](Request& r) { r.prompt_token_ids[0] = kImageToken; });
  refuses("one marker for each", [](Request& r) { r.images.push_back(r.images[0]); });
  refuses("parted", [](Request& r) { std::swap(r.prompt_token_ids[0], r.prompt_token_ids[9]); });
  refuses("this engine", [](Request& r) { r.images[0] = nullptr; });

  EngineOptions options = options_for("qwen3.5");
  options.language_model_only = true;
  Engine text_only(options);
  EXPECT_FALSE(text_only.info().image_tokens);
  EXPECT_THAT([&] { text_only.generate({about(0)}); },
              throws_with<RequestError>("--language-model-only"));
}

TEST_F(Images, OtherRequestsGoOnWhileAPictureIsEncoded) {
  run(about(0));
  EXPECT_EQ(engine_.stats().num_steps, 1 + 4);
  // A tower of two layers takes three stages, in which the other request gets all of its tokens.
  // A GPU runs them all after the first step.
  engine_.generate({about(1), make_request(3, 3, 1)});
  EXPECT_EQ(engine_.stats().num_steps, 5 + (engine_.info().device == "cpu" ? 3 : 1) + 4);
}

TEST(FeatureSupply, EncodesOnlyWhatIsNeededAndOnce) {
  ThreadPool pool(1);
  EngineOptions options = options_for("qwen3.5");
  options.device = "cpu";
  const LoadedModel loaded(options, pool, std::size_t{1} << 30);
  const Vision& vision = *loaded.model().vision();
  const std::vector<std::uint8_t> rgb(std::size_t{32} * 32 * 3, 100);
  const auto image = vision.prepare({32, 32, rgb});
  FeatureSupply supply(&vision, loaded.backend(), true, nullptr);
  // Returns how many iterations of the step loop it takes to supply the images of sequences that
  // start at the positions in `starts`.
  const auto count_turns = [&](const std::vector<int>& starts) {
    std::vector<Sequence> sequences(starts.size());
    std::vector<Sequence*> running;
    for (std::size_t i = 0; i < starts.size(); ++i) {
      sequences[i].images.placed = {{image, {{4, 20}}}};
      sequences[i].num_computed = starts[i];
      running.push_back(&sequences[i]);
    }
    int num_turns = 0;
    while (supply.work_for(running)) ++num_turns;
    for (Sequence& sequence : sequences) {
      EXPECT_EQ(sequence.images.placed[0].features != nullptr, sequence.num_computed < 20);
      sequence.images.advance_to(20);
      EXPECT_EQ(sequence.images.placed[0].features, nullptr);
    }
    return num_turns;
  };
  EXPECT_EQ(count_turns({20}), 0);
  EXPECT_EQ(count_turns({0, 16}), vision.num_layers() + 1);
  EXPECT_EQ(count_turns({16}), 1);
  supply.forget_all();
  EXPECT_EQ(count_turns({16}), vision.num_layers() + 1);
}

}  // namespace
}  // namespace graft::test
