#include <gtest/gtest.h>

#include <filesystem>

#include "fuzz/readers.hpp"
#include "support/files.hpp"

namespace lockstep::test {
namespace {

TEST(Fuzzing, EverySeedAndFindingIsReadOrRefusedByName) {
  for (const FuzzTarget& target : kFuzzTargets) {
    for (const auto& file :
         std::filesystem::directory_iterator(fixture("fuzz/") + std::string(target.name)))
      EXPECT_NO_THROW(target.run(read_file(file))) << file;
  }
}

}  // namespace
}  // namespace lockstep::test
