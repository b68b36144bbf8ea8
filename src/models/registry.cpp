#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "base/text.h"
#include "models/families.h"

namespace graft {
namespace {

struct Family {
  std::string_view model_type;
  ModelFactory make;
};

constexpr std::array kFamilies = {
    Family{"llama", make_llama},
    Family{"mistral", make_mistral},
    Family{"qwen2", make_qwen2},
    Family{"qwen3", make_qwen3},
};

}  // namespace

ModelFactory find_family(const Config& config) {
  const auto model_type = config.require<std::string>("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return family.make;
    known.push_back(family.model_type);
  }
  config.fail("model_type",
              fmt::format("is '{}', which graft does not run. Use a model of type {}.",
                          printable(model_type), fmt::join(known, ", ")));
}

}  // namespace graft
