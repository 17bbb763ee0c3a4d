#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "lockstep/lockstep.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {

inline const Context& context() { return shared_world().context(); }

inline std::vector<float> floats(const Values& values) { return {values.begin(), values.end()}; }
Values values_in(const Tensor& tensor);
/// With one dimension, in memory of its own.
Tensor tensor_of(const Values& values, DType dtype = DType::fp32);
void fill(const Tensor& tensor, const Values& values);
/// With a gradient of NaN, which shows if it is read before it is written.
Parameter callers(const std::string& name, const Values& values, DType dtype = DType::fp32,
                  DType gradient_dtype = DType::fp32);

/// On every rank. Collective.
Values state_of(const ShardedAdamW& optimizer, Quantity quantity, ParamId id);
/// What tests/fixtures/make_api.py stored under that name.
Values from_pytorch(const std::string& name);
bool pytorch_has(const std::string& name);

/// Matches a call that throws just this type, with these words in its message.
template <class Kind>
auto throws(const std::string& words) {
  return testing::Throws<Kind>(testing::AllOf(
      testing::Property(&Kind::what, testing::HasSubstr(words)),
      testing::Truly([](const Kind& error) { return typeid(error) == typeid(Kind); })));
}

}  // namespace lockstep::test
