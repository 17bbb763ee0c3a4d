// libFuzzer's entry point. The program's name, fuzz_READER, chooses the target.

#include <cerrno>
#include <cstdint>

#include "fuzz/readers.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  for (const auto& [name, run] : lockstep::test::kFuzzTargets) {
    if (std::string_view(program_invocation_short_name).ends_with(name))
      run({reinterpret_cast<const char*>(data), size});
  }
  return 0;
}
