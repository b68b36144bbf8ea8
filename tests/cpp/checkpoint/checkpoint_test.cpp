#include "checkpoint/config.h"
#include "checkpoint/ledger.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/safetensors.h"
#include "graft/errors.h"
#include "support/files.h"

namespace graft::test {
namespace {

using ::testing::ElementsAre;

std::vector<StoredTensor> parse_file(const std::string& contents) {
  const auto bytes = std::as_bytes(std::span(contents));
  return read_safetensors(FileBytes::adopt("w.safetensors", {bytes.begin(), bytes.end()}));
}

std::string file_of(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(data_bytes, '\0');
}

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return std::string("\"") + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape +
         R"(,"data_offsets":)" + offsets + "}";
}

TEST(Safetensors, ReadsScalarsEmptyTensorsAndPaddedHeaders) {
  const auto tensors = parse_file(file_of(
      R"({"__metadata__":{"format":"pt"},)" + entry("b", "F32", "[]", "[4,8]") + "," +
          entry("e", "F16", "[0,3]", "[4,4]") + "," + entry("a", "BF16", "[1,2]", "[0,4]") + "}   ",
      8));
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors[0].name, "a");
  EXPECT_EQ(tensors[0].shape, Shape({1, 2}));
  EXPECT_EQ(tensors[1].num_elements(), 0);
  EXPECT_THAT(tensors[2].to_floats(), ElementsAre(0.0F));
}

TEST(Safetensors, EveryCutOfAFileIsRefused) {
  const std::string whole = file_of("{" + entry("a", "F32", "[2]", "[0,8]") + "}", 8);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT([&] { parse_file(whole.substr(0, size)); },
                throws_with<CheckpointError>("w.safetensors", "truncated"));
  }
}

TEST(Safetensors, AHeaderThatDoesNotDescribeTheDataIsRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {entry("a", "F32", "[3]", "[0,8]"), "do not fit its shape"},
      {entry("a", "F32", "[-2]", "[0,8]"), "'shape'"},
      {entry("a", "F32", "[2]", "[8,0]"), "do not fit its shape"},
      {entry("a", "U8", "[4294967296,4294967296]", "[0,0]"), "do not fit its shape"},
      {entry("a", "C64", "[1]", "[0,8]"), "C64"},
      {entry("a", "F32", "[1]", "[0,4]"), "after the last tensor"},
      {entry("a", "F32", "[2]", "[0,8]") + "," + entry("b", "F32", "[1]", "[4,8]"), "'b'"},
      {R"("a":7)", "'dtype'"},
      {"nonsense", "not a JSON object"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { parse_file(file_of("{" + bad.first + "}", 8)); },
                throws_with<CheckpointError>("w.safetensors", bad.second));
  }
}

TEST(Safetensors, AGitLfsPointerIsNamedAsOne) {
  EXPECT_THAT([] { parse_file("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"); },
              throws_with<CheckpointError>("w.safetensors", "git lfs pull"));
}

TEST(Safetensors, AnIndexDecidesTheFilesAndCannotLeaveTheFolder) {
  const TempFolder folder;
  const StoredTensor tensor = make_tensor("a", DType::kF32, {1}, std::vector{1.0F});
  folder.write_tensors("one.safetensors", {tensor});
  folder.write_tensors("consolidated.safetensors",
                       {tensor, make_tensor("b", DType::kF32, {1}, std::vector{1.0F})});
  const auto with_shard = [&](const std::string& name) {
    folder.write("model.safetensors.index.json", R"({"weight_map":{"a":")" + name + "\"}}");
    return map_model_tensors(folder.path());
  };
  EXPECT_EQ(with_shard("one.safetensors").size(), 1);
  EXPECT_THAT([&] { with_shard("two.safetensors"); },
              throws_with<CheckpointError>("two.safetensors"));
  EXPECT_THAT([&] { with_shard("../one.safetensors"); },
              throws_with<CheckpointError>("same folder"));
}

TEST(Config, ReadsFilesAsPeopleAndPythonSaveThem) {
  const Config config = Config::parse(
      "\xEF\xBB\xBF\r\n{\"z\": 2.0,\r\n\r\n \"limit\": [0, Infinity], \"text\": \"NaN \\\" [\", "
      "\"a\": 7}\r\n",
      "c.json");
  EXPECT_EQ(config.require<int>("z"), 2);
  EXPECT_EQ(config.require<std::string>("text"), "NaN \" [");
  EXPECT_THAT(config.require<std::vector<int>>("a"), ElementsAre(7));
  EXPECT_THAT(config.keys(), ElementsAre("z", "limit", "text", "a"));
}

TEST(Config, TellsAbsentFromNullAndRecordsWhatItAssumed) {
  const Config config = Config::parse(R"({"a": null, "inner": {"b": 1}})", "c.json");
  EXPECT_TRUE(config.contains("a"));
  EXPECT_FALSE(config.has("a"));
  EXPECT_EQ(config.child("inner").value().get("b", 5), 1);
  EXPECT_EQ(config.child("inner").value().get("c", 5), 5);
  EXPECT_THAT(config.assumed_values(), ElementsAre("inner.c = 5"));
}

TEST(Config, TheLaterOfTwoEqualKeysWinsInThePlaceOfTheFirst) {
  const Config config = Config::parse(R"({"a": {"x": 1}, "b": [[1], {"a": 3}], "a": 2})", "c.json");
  EXPECT_THAT(config.keys(), ElementsAre("a", "b"));
  EXPECT_EQ(config.require<int>("a"), 2);
}

TEST(Config, APatchChangesNestedConfigsByKeyAndReplacesOtherValues) {
  const Config config =
      Config::parse(R"({"text_config": {"a": 1, "b": 2, "rope_scaling": {"c": 3}}})", "c.json");
  const Config text =
      config.patched(R"({"text_config": {"b": null, "rope_scaling": {"d": 4}}})", "--flag")
          .child("text_config")
          .value();
  EXPECT_EQ(text.require<int>("a"), 1);
  EXPECT_TRUE(text.contains("b") && !text.has("b"));
  EXPECT_THAT(text.child("rope_scaling").value().keys(), ElementsAre("d"));
  EXPECT_THAT([&] { (void)config.patched("[1]", "--flag"); }, throws_with<OptionError>("--flag"));
}

TEST(Config, ErrorsNameTheFileTheKeyAndTheValue) {
  const Config inner =
      Config::parse(R"({"inner": {"n": 1.5, "big": 1e12}})", "c.json").child("inner").value();
  EXPECT_THAT([&] { (void)inner.require<int>("n"); },
              throws_with<CheckpointError>("c.json", "inner.n", "1.5"));
  EXPECT_THAT([&] { (void)inner.require<int>("big"); }, throws_with<CheckpointError>("inner.big"));
  EXPECT_THAT([&] { (void)inner.require<bool>("m"); },
              throws_with<CheckpointError>("inner.m", "missing"));
  EXPECT_THAT([] { Config::parse("{\n\"a\": 1,\n}", "c.json"); },
              throws_with<CheckpointError>("c.json", "line 3"));
  EXPECT_THAT([] { Config::parse(std::string(100000, '['), "c.json"); },
              throws_with<CheckpointError>("nested"));
}

TEST(Ledger, BalancesOnlyWhenEveryTensorIsTakenOrSkipped) {
  const auto named = [](const char* name) {
    return make_tensor(name, DType::kF32, {1}, std::vector{1.0F});
  };
  Ledger ledger("model", {named("a.weight"), named("b.weight"), named("c.weight")});
  ledger.take("a.weight");
  ledger.skip("b.weight", "nothing reads it");
  EXPECT_NE(ledger.find("c.weight"), nullptr);
  EXPECT_THAT([&] { ledger.require_all_used("Do this."); },
              throws_with<CheckpointError>("'c.weight'", "Do this."));
  ledger.take("c.weight");
  EXPECT_NO_THROW(ledger.require_all_used(""));
  EXPECT_THAT(ledger.describe_skipped(),
              ElementsAre("Skipped 'b.weight' because nothing reads it."));
  EXPECT_THAT([&] { ledger.take("d.weight"); },
              throws_with<CheckpointError>("model", "'d.weight'", "missing"));
  EXPECT_THAT(
      [&] {
        Ledger("model", {named("a"), named("a")});
      },
      throws_with<CheckpointError>("'a'", "also in"));
}

}  // namespace
}  // namespace graft::test
