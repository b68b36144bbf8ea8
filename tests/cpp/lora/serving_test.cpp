#include "lora/peft_cases.h"
#include "support/properties.h"

namespace graft::test {
namespace {

using ::testing::IsEmpty;

class PeftOption : public ::testing::TestWithParam<std::string> {};

TEST_P(PeftOption, TheReferenceBackendMatchesPeft) {
  for (const PeftCase& one : peft_cases(GetParam())) {
    Engine engine(exact_options(one.model));
    const auto adapter = engine.load_adapter(one.folder());
    EXPECT_THAT(adapter->info().warnings, IsEmpty());
    EXPECT_LT(distance_from_peft(engine, one, adapter).largest, kExact) << one.model;
  }
}

// What is left is the 16-bit KV cache, so a small fault cannot hide in the rounding.
TEST_P(PeftOption, TheTunedBackendMatchesWithoutInt8Rounding) {
  for (const PeftCase& one : peft_cases(GetParam())) {
    EngineOptions options = options_for(one.model);
    options.int8_rounding = false;
    options.instruction_set = "portable";
    Engine engine(options);
    EXPECT_LT(distance_from_peft(engine, one, engine.load_adapter(one.folder())).largest, 0.03)
        << one.model;
  }
}

// The limits are those that the families meet without an adapter.
TEST_P(PeftOption, TheTunedBackendComesClose) {
  for (const PeftCase& one : peft_cases(GetParam())) {
    Engine engine(options_for(one.model));
    const Distance distance = distance_from_peft(engine, one, engine.load_adapter(one.folder()));
    EXPECT_LT(distance.largest, 0.5) << one.model;
    EXPECT_LT(distance.mean, 0.1) << one.model;
  }
}

INSTANTIATE_TEST_SUITE_P(Fixture, PeftOption, ::testing::ValuesIn(peft_adapter_names()),
                         as_test_name);

bool same_result(const Output& a, const Output& b) {
  return a.label_logits.empty() ? same_answer(a, b) : a.label_logits == b.label_logits;
}

// Every case on a model, with requests that also generate, and each one's answer when alone.
struct Fleet {
  explicit Fleet(const std::string& model) {
    for (const std::string& name : peft_adapter_names()) {
      for (PeftCase& one : peft_cases(name)) {
        if (one.model == model) add(model, one.request, one.folder());
      }
    }
    add(model, make_request(40, 1), {});
  }

  void add(const std::string& model, Request request, const std::filesystem::path& folder) {
    request.sampling = {.max_tokens = 4, .seed = 1, .ignore_eos = true, .logprobs = 2};
    if (requests.size() % 3 == 0) request.sampling.prompt_logprobs = 1;
    alone.push_back(run_cold(options_for(model), request, folder));
    requests.push_back(request);
    folders.push_back(folder);
  }

  std::vector<Request> requests;
  std::vector<std::filesystem::path> folders;
  std::vector<Output> alone;
};

TEST(MixedBatch, EveryKindOfAdapterEqualsItsRequestAlone) {
  for (const std::string model : {"llama-awq", "qwen2"}) {
    const Fleet fleet(model);
    check_property(8, [&] {
      EngineOptions options = options_for(model);
      options.max_num_batched_tokens = *between(7, 300);
      options.num_threads = *between(1, 2);
      if (*between(0, 2) == 0) options.max_loras = 2;
      Engine engine(options);
      std::map<std::filesystem::path, std::shared_ptr<const Adapter>> adapters = {{"", nullptr}};
      const auto picks = *rc::gen::container<std::vector<int>>(
          20, between(0, static_cast<int>(fleet.requests.size()) - 1));
      std::vector<Request> batch;
      for (const int pick : picks) {
        const auto& folder = fleet.folders[pick];
        if (!adapters.contains(folder)) adapters[folder] = engine.load_adapter(folder);
        batch.emplace_back(fleet.requests[pick]).adapter = adapters[folder];
      }
      const std::vector<Output> outputs = engine.generate(batch);
      for (std::size_t i = 0; i < picks.size(); ++i)
        RC_ASSERT(same_result(outputs[i], fleet.alone[picks[i]]));
    });
  }
}

Request invoking_at(std::initializer_list<int> starts) {
  Request request = make_request(70, 3);
  for (const int start : starts)
    std::ranges::copy(std::vector{7, 201, 33}, request.prompt_token_ids.begin() + start);
  return request;
}

TEST(ALora, SharesTheBasesBlocksBeforeItsInvocationAndNoOthers) {
  Engine engine(options_for("llama"));
  const auto alora = engine.load_adapter(fixture("peft/alora"));
  const Request request = invoking_at({37});
  const Output base = run_with(engine, request, nullptr);
  const Output adapted = run_with(engine, request, alora);
  EXPECT_EQ(adapted.num_cached_tokens, 32);
  EXPECT_TRUE(same_answer(adapted, run_cold(options_for("llama"), request, fixture("peft/alora"))));
  EXPECT_FALSE(same_answer(adapted, base));
  EXPECT_EQ(run_with(engine, request, alora).num_cached_tokens, 64);
  EXPECT_TRUE(same_answer(run_with(engine, request, nullptr), base));
}

TEST(ALora, DoesNotReuseBlocksOfAnEarlierInvocation) {
  Engine engine(options_for("llama"));
  const auto alora = engine.load_adapter(fixture("peft/alora"));
  run_with(engine, invoking_at({18}), alora);
  const Output output = run_with(engine, invoking_at({18, 60}), alora);
  EXPECT_EQ(output.num_cached_tokens, 16);
  EXPECT_TRUE(same_answer(
      output, run_cold(options_for("llama"), invoking_at({18, 60}), fixture("peft/alora"))));
}

TEST(ALora, WithASavedNormSharesNothingWithTheBase) {
  Engine engine(options_for("qwen2"));
  run_with(engine, invoking_at({37}), nullptr);
  const auto alora = engine.load_adapter(fixture("peft/alora-saved-norm"));
  EXPECT_EQ(run_with(engine, invoking_at({37}), alora).num_cached_tokens, 0);
}

TEST(Vocabulary, IsTheAdaptersForItsRequestsAlone) {
  Engine engine(options_for("qwen2"));
  const auto more = engine.load_adapter(fixture("peft/tied-added-tokens"));
  const auto fewer = engine.load_adapter(fixture("peft/tied-fewer-tokens"));
  EXPECT_EQ(more->info().vocab_size, 323);
  const Request request{{1, 322}, {.max_tokens = 2, .allowed_token_ids = {321}}};
  EXPECT_EQ(run_with(engine, request, more).token_ids, (std::vector{321, 321}));
  EXPECT_THAT([&] { run_with(engine, request, nullptr); }, throws_with<RequestError>("322", "319"));
  EXPECT_THAT(
      [&] {
        run_with(engine, {{1, 300}}, fewer);
      },
      throws_with<RequestError>("300", "299"));
}

TEST(Classifier, AnswersOnlyRequestsToClassify) {
  Engine engine(options_for("llama"));
  const auto classifier = engine.load_adapter(fixture("peft/classifier"));
  EXPECT_EQ(classifier->info().num_labels, 3);
  const Output output =
      run_with(engine, {.prompt_token_ids = {4, 5}, .classify = true}, classifier);
  EXPECT_EQ(output.finish_reason, FinishReason::kStop);
  EXPECT_THAT(output.token_ids, IsEmpty());
  EXPECT_THAT([&] { run_with(engine, {{4}}, classifier); },
              throws_with<RequestError>("cannot generate"));
  EXPECT_THAT([&] { run_with(engine, {.prompt_token_ids = {4}, .classify = true}, nullptr); },
              throws_with<RequestError>("classification head"));
}

TEST(Classifier, ReadsTheLastTokenThatIsNotPaddingOfAFullLengthPrompt) {
  const TempFolder model("models/llama");
  model.patch_json("config.json", R"({"pad_token_id": 380})");
  PeftCase one = peft_cases("classifier").front();
  one.request.prompt_token_ids.resize(48, 380);
  EngineOptions options = exact_options(model.path());
  options.max_model_len = 48;
  Engine engine(options);
  const auto classifier = engine.load_adapter(one.folder());
  EXPECT_LT(distance_from_peft(engine, one, classifier).largest, kExact);
  one.request.prompt_token_ids.back() = 9;
  EXPECT_GT(distance_from_peft(engine, one, classifier).largest, 0.1);
  one.request.prompt_token_ids.push_back(9);
  EXPECT_THAT([&] { run_with(engine, one.request, classifier); },
              throws_with<RequestError>("49 tokens"));
}

TEST(Digest, ChangesWithEveryTensorButNotWithThePath) {
  for (const std::string name :
       {"dora", "saved-modules", "tokens", "lora-only-biases", "classifier"}) {
    const Engine engine(options_for(peft_cases(name).front().model));
    const std::string digest = engine.load_adapter(fixture("peft") / name)->info().digest;
    const TempFolder copy("peft/" + name);
    EXPECT_EQ(engine.load_adapter(copy.path())->info().digest, digest);
    std::vector<StoredTensor> all;
    copy.edit_tensors(kAdapterWeights, [&](auto& tensors) { all = tensors; });
    for (std::size_t i = 0; i < all.size(); ++i) {
      std::vector<StoredTensor> tensors = all;
      std::vector<std::byte> bytes(all[i].bytes.begin(), all[i].bytes.end());
      bytes[bytes.size() - 2] ^= std::byte{1};
      tensors[i].bytes = bytes;
      copy.write_tensors(kAdapterWeights, tensors);
      EXPECT_NE(engine.load_adapter(copy.path())->info().digest, digest) << all[i].name;
    }
  }
}

TEST(PrefixCache, DoesNotServeAnAdapterThatWasRewrittenInPlace) {
  const std::vector<std::pair<std::string, std::string>> edits = {
      {"peft/dora", R"({"lora_alpha": 4})"},
      {"peft/embeddings", R"({"use_rslora": true})"},
      {"peft/tokens", R"({"trainable_token_indices": {"embed_tokens": [90, 5, 41]}})"}};
  for (const auto& [name, patch] : edits) {
    Engine engine(options_for("llama"));
    const TempFolder folder(name);
    const Request request = make_request(70, 3);
    run_with(engine, request, engine.load_adapter(folder.path()));
    EXPECT_EQ(run_with(engine, request, engine.load_adapter(folder.path())).num_cached_tokens, 64);
    folder.patch_json(kAdapterConfig, patch);
    const Output output = run_with(engine, request, engine.load_adapter(folder.path()));
    EXPECT_EQ(output.num_cached_tokens, 0) << name;
    EXPECT_TRUE(same_answer(output, run_cold(options_for("llama"), request, folder.path())));
  }
}

TEST(Lifetime, AnAdapterOutlivesItsFilesAndDiesWithItsLastRequest) {
  EngineOptions options = options_for("llama");
  options.max_num_seqs = 2;
  Engine engine(options);
  Request request = make_request(40, 20);
  const Output cold = run_cold(options, request, fixture("peft/added-tokens"));
  {
    const TempFolder folder("peft/added-tokens");
    request.adapter = engine.load_adapter(folder.path());
    std::filesystem::resize_file(folder.path() / kAdapterWeights, 0);
  }
  const std::weak_ptr<const Adapter> watched = request.adapter;
  EXPECT_TRUE(same_answer(engine.generate({request}).front(), cold));
  request.sampling.max_tokens = 900;
  const auto ids = engine.submit({request, request, request});  // two run, and one waits
  request.adapter = nullptr;
  EXPECT_FALSE(watched.expired());
  for (const RequestId id : ids) engine.abort(id);
  for (std::size_t finished = 0; finished < ids.size();) {
    for (const Output& output : engine.poll(std::chrono::seconds(1)))
      finished += output.finish_reason ? 1 : 0;
  }
  EXPECT_TRUE(watched.expired());
}

}  // namespace
}  // namespace graft::test
