// What a run says of its time, and the commands that study it. No test here depends on a speed.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "core/host.hpp"
#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Study : public testing::Test {
 protected:
  std::string sweep(const std::string& options) const {
    return fmt::format("scale --out {} --data {} --steps 3 {}", shell_quoted(out),
                       shell_quoted(fixture("parity/text.txt")), options);
  }

  static Json predicted(const std::string& options) {
    const Outcome outcome = run_program(0, "plan --json " + options);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out)["rows"];
  }

  const TempFolder folder;
  const std::string out = folder / "a study";
};

TEST_F(Study, MetricsSplitEachStepAndCountItsWork) {
  ASSERT_EQ(run_program(2, tiny_run(out) + " --transport messages --peak-tflops 0.001").status, 0);
  // 2 blocks of width 24 and a head of 128 rows, with sequences of 48.
  const double flops = 12 * 48 * (6 * (2 * 12 * 24 * 24 + 128 * 24) + 12 * 2 * 24 * 48);
  for (const Json& step : read_metrics(out)) {
    double total = 0;
    for (const auto& [name, milliseconds] : step["phase_ms"].items()) {
      total += milliseconds.get<double>();
      EXPECT_EQ(milliseconds > 0, name != "check" || step["step"] == 1) << name;
    }
    EXPECT_NEAR(total, step["step_ms"], 0.01);
    EXPECT_EQ(step["bytes_sent"], 2 * 4 * 3 * 4096);  // Half of six blocks, out and back.
    EXPECT_THAT(step["slowest_rank"], testing::AnyOf(0, 1));
    EXPECT_GE(step["slowest_rank_ms"], step["phase_ms"]["backward"]);
    EXPECT_NEAR(step["mfu"].get<double>() * step["step_ms"].get<double>(), 1e3 * flops / 2e9, 1e-6);
  }
}

TEST_F(Study, ASweepRecordsEveryRunAndMarksThoseWithTooFewCores) {
  std::filesystem::copy(fixture("parity/start"), folder / "=a,\"b");
  const Index threads = static_cast<Index>(bound_cores().count());
  const Outcome outcome = run_shell(
      fmt::format("cd {} && {} {}", shell_quoted(folder.path()), program_on(0),
                  sweep(fmt::format("--json --ranks 2,1 --mode strong,weak --reduce ordered "
                                    "--global-batch 3 --threads {} --model '=a,\"b'",
                                    threads))));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("no measure of speed"));
  const Json rows = Json::parse(outcome.out)["rows"];
  ASSERT_EQ(rows.size(), 4);
  EXPECT_EQ(rows[0]["state_hash"], rows[1]["state_hash"]);
  EXPECT_NE(rows[2]["state_hash"], rows[3]["state_hash"]);
  EXPECT_EQ(rows[3]["global_batch"], 6);
  EXPECT_EQ(rows[1]["oversubscribed"], true);
  EXPECT_EQ(rows[1]["efficiency"], nullptr);
  EXPECT_EQ(rows[0]["efficiency"], core_quota().value_or(threads) < threads ? Json() : Json(1));
  EXPECT_EQ(read_file(out + "/scale.json"), outcome.out);
  EXPECT_THAT(read_file(out + "/scale.csv"),
              HasSubstr("\n\"'=a,\"\"b\",\"weak\",\"ordered\",1,2,6,"));
  EXPECT_THAT(run_program(0, sweep("")).err, HasSubstr("new or empty"));
}

TEST_F(Study, ASweepWithABadOptionLeavesNothingAndOneWithAFailedRunGoesOn) {
  const Outcome refused = run_program(0, sweep("--lr fast"));
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.messages(), testing::ElementsAre(HasSubstr("--lr takes a number")));
  EXPECT_FALSE(std::filesystem::exists(out));

  // It stands in for Slurm, and has no two ranks to give.
  std::filesystem::permissions(
      folder.write("srun", "#!/bin/sh\n[ \"$2 $3\" = '2 a b' ] && exit 9; shift 3; exec \"$@\"\n"),
      std::filesystem::perms::owner_all);
  const Outcome partly = run_shell(
      fmt::format("PATH={}:$PATH {} {}", shell_quoted(folder.path()), program_on(0),
                  sweep("--launcher srun --launcher-options='\"a b\"' --zero 0,1 --seq-len 8")));
  EXPECT_EQ(partly.status, 1);
  EXPECT_THAT(partly.out, HasSubstr("srun ended with status 9"));
  EXPECT_THAT(partly.err, HasSubstr("2 of 4 runs failed"));
  EXPECT_EQ(Json::parse(read_file(out + "/scale.json"))["rows"][1]["step_ms"], nullptr);
  EXPECT_EQ(run_program(0, fmt::format("report {0} --out {0}/page", shell_quoted(out))).status, 0);

  Json edited = Json::parse(read_file(out + "/scale.json"));
  edited["rows"][0]["ranks"] = 1e59;
  std::ofstream(out + "/scale.json") << edited;
  EXPECT_THAT(run_program(0, fmt::format("report {0} --out {0}/other", shell_quoted(out))).err,
              HasSubstr("scale.json has 1e+59 for ranks, which is no count"));
}

TEST_F(Study, APlanHasTheStateOfARealRunAndFollowsItsFigures) {
  ASSERT_EQ(run_program(3, tiny_run(out) + " --dtype bf16").status, 0);
  const Json row =
      predicted("--ranks 3 --dtype bf16 --model " + shell_quoted(fixture("parity/start")))[0];
  EXPECT_NEAR(row["state_bytes"], read_summary(out)["state_bytes_per_rank"], 1024);
  EXPECT_EQ(row["bytes_sent"], read_metrics(out)[0]["bytes_sent"]);
  EXPECT_EQ(row["step_ms"], nullptr);

  const std::string gpus =
      "--model gpt2 --device cuda --memory-gbs 3000 --link-gbs 200 --latency-us 1e-9 --no-overlap ";
  const Json rows = predicted(gpus + "--tflops 600 --network-gbs 10");
  ASSERT_EQ(rows.back()["ranks"], 4096);
  EXPECT_NEAR(rows[0]["update_ms"], 1e3 * 32 * 124'439'808 / 3e12, 1e-6);
  for (const auto& [index, rate] : {std::pair{3, 200e6}, {4, 10e6}})
    EXPECT_NEAR(rows[index]["communication_ms"], rows[index]["bytes_sent"].get<double>() / rate,
                1e-6);
  EXPECT_GT(predicted(gpus + "--tflops 300")[0]["compute_ms"], rows[0]["compute_ms"]);

  const std::string machine =
      folder.write("doctor.json", run_program(2, "doctor --bytes 100000 --json").out);
  EXPECT_THAT(run_program(0, "plan --machine " + shell_quoted(machine)).out,
              AllOf(HasSubstr("A prediction"), HasSubstr("2 to a host"),
                    testing::Not(HasSubstr("For times"))));
  EXPECT_THAT(run_program(0, "plan --tflops 0").err, HasSubstr("--tflops must be positive"));
}

TEST_F(Study, AReportReplacesNoOtherFileAndNamesABadLine) {
  const std::string report =
      fmt::format("report {} --out {}", shell_quoted(out), shell_quoted(folder / "page"));
  folder.write("a study/metrics.jsonl", "{\"step\": 1}\r\n\n{\"step\": 2, \"lo");
  EXPECT_EQ(run_program(0, report).status, 0);
  EXPECT_EQ(run_program(0, report).status, 0);
  folder.write("page", "mine");
  EXPECT_THAT(run_program(0, report).err, HasSubstr("is no report"));
  EXPECT_EQ(read_file(folder / "page"), "mine");
  folder.write("a study/metrics.jsonl", "{\"step\": 1}\n{\n");
  EXPECT_THAT(run_program(0, report).err, HasSubstr("metrics.jsonl, line 2"));
}

}  // namespace
}  // namespace lockstep::test
