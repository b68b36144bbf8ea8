#include "base/pattern.h"

#include <gmock/gmock.h>

#include "graft/errors.h"
#include "support/files.h"

namespace graft::test {
namespace {

TEST(Pattern, MatchesAsPythonDoes) {
  const Pattern pattern(R"(layers\.(?!0)\d+\.mlp)", "test");
  EXPECT_TRUE(pattern.matches_whole("layers.12.mlp"));
  EXPECT_FALSE(pattern.matches_whole("layers.12.mlp.up_proj"));
  EXPECT_TRUE(pattern.matches_start("layers.12.mlp.up_proj"));
  EXPECT_FALSE(pattern.matches_start("model.layers.12.mlp"));
  EXPECT_TRUE(pattern.occurs_in("model.layers.12.mlp"));
  EXPECT_FALSE(pattern.occurs_in("model.layers.0.mlp"));
}

// Each result is that of Python's re.fullmatch.
TEST(Pattern, TakesPythonsOwnSyntax) {
  struct Case {
    const char* expression;
    const char* name;
    bool matches;
  };
  for (const auto& [expression, name, matches] : std::vector<Case>{
           {R"(\A.*mlp\Z)", "layers.0.mlp", true},
           {R"(.*(?<!lm_)head)", "score_head", true},
           {R"(.*(?<!lm_)head)", "lm_head", false},
           {R"((?P<digit>\d)\.(?P=digit))", "3.3", true},
           {R"((?P<digit>\d)\.(?P=digit))", "3.4", false},
           {"(?i)Q_PROJ", "q_proj", true},
           {"q|q_proj", "q_proj", true},
           {R"(\u00e9\w)", "éé", true},
           {R"(\{,2})", "{,2}", true},
           {"", "", true},
       }) {
    EXPECT_EQ(Pattern(expression, "test").matches_whole(name), matches)
        << expression << " " << name;
  }
}

TEST(Pattern, RefusesWhatItWouldMisread) {
  for (const char* expression : {"(", R"(layers\.\d{,2})"}) {
    EXPECT_THAT([&] { Pattern(expression, "the key"); }, throws_with<CheckpointError>("the key"));
  }
}

TEST(Pattern, RefusesToTakeExponentialTime) {
  const Pattern pattern("(a|aa)*[bc]", "the key");
  EXPECT_THAT([&] { return pattern.matches_whole(std::string(200, 'a')); },
              throws_with<CheckpointError>("the key"));
}

}  // namespace
}  // namespace graft::test
