#include "core/hasher.hpp"

#include <xxhash.h>

#include "core/error.hpp"

namespace lockstep {
namespace {

void check_xxhash(XXH_errorcode status) {
  if (status != XXH_OK) throw Error("xxHash failed");
}

}  // namespace

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  check_xxhash(XXH3_128bits_reset(state_.get()));
}

void Hasher::add(const void* data, Index bytes) {
  if (bytes > 0) check_xxhash(XXH3_128bits_update(state_.get(), data, bytes));
}

std::string Hasher::finish() {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  check_xxhash(XXH3_128bits_reset(state_.get()));
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string hash_of(std::string_view bytes) {
  Hasher hasher;
  hasher.add(bytes.data(), std::ssize(bytes));
  return hasher.finish();
}

}  // namespace lockstep
