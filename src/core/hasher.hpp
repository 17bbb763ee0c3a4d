#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/index.hpp"

struct XXH3_state_s;  // NOLINT(readability-identifier-naming): xxHash's name

namespace lockstep {

/// XXH3-128 of some bytes, however they are cut up.
class Hasher {
 public:
  static constexpr std::size_t kDigits = 32;

  Hasher();

  void add(const void* data, Index bytes);
  /// In hexadecimal, as `xxh128sum` prints it. It then starts again.
  std::string finish();

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

std::string hash_of(std::string_view bytes);

}  // namespace lockstep
