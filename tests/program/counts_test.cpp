#include "cli/counts.hpp"

#include <gmock/gmock.h>

#include <map>

#include "support/files.hpp"

namespace lockstep::test {
namespace {

TEST(Counts, AreReadExactlyInEverySpelling) {
  const std::map<std::string, Index> cases{{"0", 0},
                                           {"010", 10},
                                           {"+7", 7},
                                           {"-1", -1},
                                           {"1e5", 100'000},
                                           {"1e+05", 100'000},
                                           {"2.5E3", 2500},
                                           {"10_000", 10'000},
                                           {"10k", 10'000},
                                           {"1.1K", 1100},
                                           {"2M", 2'000'000},
                                           {"1.5B", 1'500'000'000},
                                           {"1T", 1'000'000'000'000},
                                           {"0.0010k", 1},
                                           {"9007199254740993", 9'007'199'254'740'993}};
  for (const auto& [text, value] : cases) EXPECT_EQ(parse_count("--steps", text), value) << text;
}

TEST(Counts, OthersAreRefusedWithTheOption) {
  for (const char* text :
       {"", "k", "1.5", "10.000", "1,000", "1.0001k", "1e-1", "2m", "1e3k", "_1", "1 k"}) {
    EXPECT_THAT(rejection_of([&] { parse_count("--steps", text); }),
                testing::HasSubstr("--steps takes a whole number"))
        << text;
  }
  EXPECT_THAT(rejection_of([] { parse_count("--steps", "1e19"); }),
              testing::HasSubstr("out of range"));
}

}  // namespace
}  // namespace lockstep::test
