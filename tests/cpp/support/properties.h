#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <sstream>

namespace graft::test {

// Uniform over [low, high] in every case, regardless of RapidCheck's growing size parameter.
inline rc::Gen<int> between(int low, int high) {
  return rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

// Tries a RapidCheck property on the same cases in every run, or on those of --gtest_random_seed.
template <class Property>
void check_property(int num_cases, const Property& property) {
  rc::detail::TestParams params;
  params.seed = GTEST_FLAG_GET(random_seed);
  params.maxSuccess = num_cases;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata(), params);
  if (result.template is<rc::detail::SuccessResult>()) return;
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  ADD_FAILURE() << message.str();
}

}  // namespace graft::test
