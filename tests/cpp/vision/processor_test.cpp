#include "vision/processor.h"

#include <fmt/format.h>

#include <bit>
#include <map>
#include <nlohmann/json.hpp>

#include "support/files.h"

namespace graft::test {
namespace {

// Both as in tests/fixtures/make/make_vision.py.
Bitmap noise(Size size) {
  Bitmap image(size);
  for (std::uint32_t i = 0; i < image.rgb.size(); ++i)
    image.rgb[i] = i * (i + 7) * 2654435761U >> 24;
  return image;
}

struct Checksum {
  std::uint64_t sum = 0;
  std::uint64_t count = 0;

  void add(std::uint64_t word) { sum += word * (2 * count++ + 1); }
};

std::vector<std::uint64_t> summary(Size image, const Tiling& tiling) {
  Checksum pixels;
  for (const Bitmap& tile : tiling.tiles) {
    for (std::size_t i = 0; i < tile.rgb.size(); ++i) {
      pixels.add(std::bit_cast<std::uint32_t>(tiling.values[i % kNumChannels][tile.rgb[i]]));
    }
  }
  Checksum text;
  for (const char byte : tiling.info.text) text.add(static_cast<std::uint8_t>(byte));
  const Size tile = tiling.tiles.front().size;
  return {product(image.width),
          product(image.height),
          tiling.tiles.size(),
          product(tile.height),
          product(tile.width),
          pixels.sum,
          text.sum};
}

Processor make(Planner planner, const PatchShape& shape, const std::string& stored,
               const std::string& kwargs = "") {
  return {planner, shape, ProcessorSettings(Config::parse(stored, "stored.json")), kwargs};
}

void expect_the_checksums_of(const char* name) {
  const std::map<std::string, Planner> planners = {{"qwen3.5", plan_qwen},
                                                   {"llama4", plan_llama4},
                                                   {"internvl-hf", plan_internvl},
                                                   {"gemma3", plan_gemma3},
                                                   {"gemma4", plan_gemma4},
                                                   {"qwen2.5-vl", plan_qwen},
                                                   {"qwen3-vl", plan_qwen},
                                                   {"mistral3", plan_mistral3},
                                                   {"gemma4-unified", plan_gemma4_unified}};
  const Config file = Config::read(fixture(name));
  ASSERT_FALSE(file.json()["cases"].empty());
  for (const Json& setup : file.json()["cases"]) {
    const std::string kwargs = setup["kwargs"].dump();
    SCOPED_TRACE(setup["model"].dump() + setup["stored"].dump() + kwargs);
    const PatchShape shape{setup["shape"][0], setup["shape"][1], setup["shape"][2]};
    const Processor processor = make(planners.at(setup["model"]), shape, setup["stored"].dump());
    for (const Json& expected : setup["images"]) {
      const Size size{expected[0], expected[1]};
      const Tiling tiling = processor(noise(size).view(), kwargs);
      EXPECT_EQ(summary(size, tiling), expected.get<std::vector<std::uint64_t>>());
      EXPECT_EQ(tiling.info.num_tokens,
                tiling.tiles.size() * (tiling.tiles[0].size / shape.token_size()).area());
    }
  }
}

TEST(Processor, GivesTransformersPixelsAndTextBitForBit) {
  expect_the_checksums_of("vision/processors.json");
}

TEST(Processor, MatchesTransformersUnderPublishedSettings) {
  expect_the_checksums_of("vision/published.json");
}

TEST(Processor, ARequestsSettingsBeatTheServersWhichBeatTheStored) {
  const auto num_tokens = [](const std::string& of_server, const std::string& of_request) {
    const auto processor =
        make(plan_qwen, {4, 2}, R"({"min_pixels": 64, "max_pixels": 1024})", of_server);
    return processor(Bitmap({64, 64}).view(), of_request).info.num_tokens;
  };
  EXPECT_EQ(num_tokens("", ""), 16);
  EXPECT_EQ(num_tokens(R"({"size": {"longest_edge": 256}})", R"({"fps": 2})"), 4);
  EXPECT_EQ(num_tokens(R"({"max_pixels": 256})", R"({"max_pixels": 576})"), 9);
  EXPECT_EQ(num_tokens("", R"({"do_resize": false})"), 64);
}

TEST(Processor, PrefersTheNestedSettingsToThePreprocessorsFile) {
  const TempFolder folder;
  const auto max_patches = [&] {
    return ProcessorSettings::read({folder.path()})->get({"max_patches"}, 0);
  };
  EXPECT_FALSE(ProcessorSettings::read({folder.path()}));
  folder.write("preprocessor_config.json", "\xEF\xBB\xBF{\"max_patches\": 3}\r\n");
  folder.write("processor_config.json", R"({"max_patches": 4})");
  EXPECT_EQ(max_patches(), 3);
  folder.write("processor_config.json", R"({"image_processor": {"max_patches": 5}})");
  EXPECT_EQ(max_patches(), 5);
}

TEST(Processor, BlamesABadSettingOnWhoeverGaveIt) {
  struct Case {
    Planner planner;
    std::string settings;
    std::string key;
  };
  const PatchShape shape{4, 2, 1024};
  const Bitmap image({8, 8});
  for (const Case& bad :
       std::vector<Case>{{plan_qwen, R"({"patch_size": 14})", "patch_size"},
                         {plan_qwen, R"({"min_pixels": 2000000000})", "min_pixels"},
                         {plan_qwen, R"({"resample": 1})", "resample"},
                         {plan_llama4, R"({"size": {"height": 32}})", "size.height"},
                         {plan_llama4, R"({"max_patches": 100000})", "max_patches"},
                         {plan_llama4, R"({"image_std": [1, 0, 1]})", "image_std"},
                         {plan_internvl, R"({"min_patches": 13})", "min_patches"},
                         {plan_internvl_chat, R"({"force_image_size": 448})", "force_image_size"},
                         {plan_gemma3, R"({"do_resize": false})", "do_resize"},
                         {plan_gemma3, R"({"image_mean": [1, 2]})", "image_mean"},
                         {plan_mistral3, R"({"size": {"longest_edge": 0}})", "size.longest_edge"},
                         {plan_mistral3, R"({"do_center_crop": true})", "do_center_crop"},
                         {plan_gemma4, R"({"max_soft_tokens": 100})", "max_soft_tokens"},
                         {plan_gemma4, R"({"do_rescale": "yes"})", "do_rescale"}}) {
    EXPECT_THAT([&] { make(bad.planner, shape, bad.settings); },
                throws_with<CheckpointError>("stored.json", bad.key));
    EXPECT_THAT([&] { make(bad.planner, shape, "{}", bad.settings); },
                throws_with<OptionError>("mm_processor_kwargs", bad.key));
    EXPECT_THAT([&] { make(bad.planner, shape, "{}")(image.view(), bad.settings); },
                throws_with<RequestError>("mm_processor_kwargs", bad.key));
  }
  EXPECT_THAT([&] { make(plan_llama4, shape, "{}", R"({"max_pixels": 5})"); },
              throws_with<OptionError>("max_pixels", "max_patches"));
}

TEST(Processor, RefusesPixelsThatItCannotTake) {
  const Processor processor = make(plan_gemma4, {4, 3, 240}, R"({"max_soft_tokens": 70})");
  const auto refusal = [&](const Pixels& pixels, const char* words) {
    EXPECT_THAT([&] { processor(pixels, ""); }, throws_with<RequestError>(words));
  };
  refusal({0, 4, {}}, "0 by 4");
  refusal({1 << 20, 1 << 20, {}}, "must have 1 to");
  refusal(Bitmap({201, 1}).view(), "200 times");
  refusal({4, 4, Bitmap({4, 3}).rgb}, "36 bytes");
  refusal(Bitmap({100, 1}).view(), "positions");
  const Processor unset(plan_gemma4, {4, 3, 240}, std::nullopt, "");
  EXPECT_THAT(
      [&] {
        unset(Bitmap({4, 4}).view(), "");
      },
      throws_with<RequestError>("preprocessor_config.json"));
}

}  // namespace
}  // namespace graft::test
