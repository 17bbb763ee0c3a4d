// The program at scale: the later stages, groups, sharded exports, and many data files.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>

#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

TEST(AtScale, AShardedExportReplacesASingleFileAndLoadsAsTheSameModel) {
  const TempFolder folder;
  const std::string run = tiny_run(folder / "run") + " --zero 3 --shard-ranks 2 --steps 6 --resume";
  const auto exists = [&](const std::string& name) {
    return std::filesystem::exists(folder / ("run/model/" + name));
  };
  ASSERT_EQ(run_program(4, run + " --stop-after 2").status, 0);
  EXPECT_TRUE(exists("model.safetensors"));
  ASSERT_EQ(run_program(4, run + " --stop-after 4 --max-shard-size 20k").status, 0);
  EXPECT_TRUE(exists("model.safetensors.index.json") && !exists("model.safetensors"));

  ASSERT_EQ(run_program(4, tiny_run(folder / "whole") +
                               " --zero 3 --shard-ranks 2 --steps 6 --stop-after 4")
                .status,
            0);
  const auto evaluated = [&](const std::string& name) {
    return run_program(0, fmt::format("eval --data {} --model {}", fixture("parity/text.txt"),
                                      folder / (name + "/model")))
        .out;
  };
  EXPECT_THAT(evaluated("run"), testing::AllOf(HasSubstr("loss"), evaluated("whole")));
  EXPECT_EQ(read_summary(folder / "run")["state_hash"],
            read_summary(folder / "whole")["state_hash"]);

  ASSERT_EQ(run_program(2, run).status, 0);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "run/model"), {}), 2);
}

TEST(AtScale, CombinationsThatAreNotBuiltAreRefusedByTheirOptions) {
  const TempFolder folder;
  for (const auto& [options, words] :
       {std::pair("--zero 2 --reduce allreduce", "--reduce allreduce"),
        {"--shard-ranks 1 --reduce ordered", "--shard-ranks cannot go with --reduce ordered"},
        {"--shard-ranks 2", "--shard-ranks must divide the 1 rank"}}) {
    const Outcome outcome = run_program(0, fmt::format("{} {}", tiny_run(folder / "run"), options));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(words));
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
}

TEST(AtScale, RanksThatOpenOnlyTheFilesThatTheyReadTrainAsOneThatOpensAll) {
  const TempFolder folder;
  const std::string text = read_file(fixture("parity/text.txt"));
  for (std::size_t part = 0; part < 12; ++part)
    folder.write(fmt::format("a/data/{:02}.txt", part), text.substr(part * 100, 100));
  const auto job = [&](const std::string& out) {
    return fmt::format("train --data data --model {} --out {} --steps 4 --reduce ordered",
                       fixture("parity/start"), folder / out);
  };
  for (const int ranks : {1, 3})
    ASSERT_EQ(run_shell(fmt::format("cd {} && {} {}", folder / "a", program_on(ranks),
                                    job(std::to_string(ranks))))
                  .status,
              0);
  EXPECT_EQ(read_summary(folder / "1")["state_hash"], read_summary(folder / "3")["state_hash"]);

  // Rank 1 has other text under the same names.
  std::filesystem::copy(folder / "a", folder / "b", std::filesystem::copy_options::recursive);
  std::filesystem::remove(folder / "b/data/05.txt");
  folder.write("b/data/05.txt", text.substr(1, 100));
  const Outcome outcome = run_shell(fmt::format(
      "{} {} : -np 1 --wdir {} {} {}", program_on(1, "--wdir " + folder / "a"),
      job("mixed") + " --steps 40", folder / "b", program_on(0), job("mixed") + " --steps 40"));
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("05.txt is not the file that rank 0 has"));
}

TEST(AtScale, PlanFitsLlama70bOn64GpusAtStageThreeAndCostsRingsByTheirLength) {
  const auto rows_of = [](const std::string& options) {
    return Json::parse(
        run_program(0, fmt::format("plan --model {} --device cuda --dtype bf16 --recompute "
                                   "--seq-len 8192 --batch-per-rank 1 --json --no-overlap "
                                   "--tflops 700 --memory-gbs 3000 --link-gbs 1e9 {}",
                                   fixture("llama3-70b.json"), options))
            .out)["rows"];
  };
  const Json rows = rows_of("--zero 3 --ranks 64,4096");
  EXPECT_LT(rows[0]["memory_bytes"], Index{76} << 30);
  EXPECT_GT(rows_of("--zero 2 --ranks 64")[0]["memory_bytes"], Index{140} << 30);
  // With endless bandwidth: 82 units go three times round 512 hosts, at 0.6 us a hop and 2.7
  // between hosts.
  const double rings_ms = 3 * 82 * (6.6 + 3584 * 0.6 + 511 * 2.7) / 1000;
  EXPECT_NEAR(rows[1]["communication_ms"].get<double>() / rings_ms, 1, 0.01);
  EXPECT_LT(rows_of("--zero 3 --ranks 4096 --shard-ranks 64")[0]["communication_ms"],
            rings_ms / 10);
}

}  // namespace
}  // namespace lockstep::test
