#include "support/values.hpp"

#include <cmath>

namespace lockstep::test {

double relative_distance(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) return kInf;
  Values difference = actual;
  for (std::size_t i = 0; i < actual.size(); ++i) difference[i] -= expected[i];
  return norm_of(difference) / norm_of(expected);
}

testing::AssertionResult are_close(const Values& actual, const Values& expected, double relative,
                                   double absolute) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (is_within(actual[i], expected[i], absolute + relative * std::abs(expected[i]))) continue;
    return testing::AssertionFailure()
           << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace lockstep::test
