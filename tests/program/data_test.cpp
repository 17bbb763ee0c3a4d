// The program on packed documents, on mixtures, and on data as people name it.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <map>

#include "program/program.hpp"
#include "support/token_files.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Data : public testing::Test {
 protected:
  Data() {
    const std::string text = read_file(fixture("parity/text.txt"));
    for (std::size_t i = 0; i < 60; ++i)
      folder.write(fmt::format("{}/{:02}.txt", i < 40 ? "a" : "b", i),
                   text.substr(11 * i, 3 + i * 7 % 23));
  }

  Outcome in_folder(int ranks, const std::string& arguments) const {
    return run_shell(fmt::format("cd {} && HOME=$PWD {} {}", shell_quoted(folder.path()),
                                 program_on(ranks), arguments));
  }
  Outcome train(int ranks, const std::string& options, int status = 0) const {
    Outcome outcome = in_folder(
        ranks, fmt::format("train --model {} --seq-len 16 --steps 6 --warmup 2 --global-batch 5 {}",
                           shell_quoted(fixture("parity/start")), options));
    EXPECT_EQ(outcome.status, status) << outcome.err;
    return outcome;
  }
  Json sequences_of(const std::string& run, int step) const {
    return Json::parse(
        in_folder(0, fmt::format("data {} --json --step {}", run, step)).out)["sequences"];
  }

  const TempFolder folder;
};

TEST_F(Data, APackedMixtureHasTheSameBitsOnAnyRanksAndAcrossAResume) {
  const std::string options =
      "--data a b --data-weights 7 3 --packing documents --reduce ordered --micro-batch 1 ";
  train(0, options + "--out alone");
  train(3, options + "--out resumed --stop-after 3 --zero 3");
  ASSERT_EQ(in_folder(2, "train --out resumed --resume").status, 0);
  const Json summary = read_summary(folder / "alone");
  EXPECT_EQ(read_summary(folder / "resumed")["state_hash"], summary["state_hash"]);
  const std::vector<double> losses = summary["val_losses"];
  EXPECT_EQ(read_metrics(folder / "alone").back()["val_losses"], losses);
  EXPECT_NEAR(summary["val_loss"], 0.7 * losses.at(0) + 0.3 * losses.at(1), 1e-12);

  int from_a = 0;
  for (int step = 1; step <= 6; ++step) {
    const Json sequences = sequences_of("resumed", step);
    EXPECT_EQ(sequences, sequences_of("alone", step));
    for (const Json& sequence : sequences)
      from_a += sequence["file"].get<std::string>().starts_with(folder / "a/") ? 1 : 0;
    EXPECT_LT(std::abs(from_a - 3.5 * step), 1);
  }
}

TEST_F(Data, EachSourceGoesOnWhereItWasWhenTheWeightsChange) {
  const std::string options = "--out run --resume --val-fraction 0 --global-batch 2 ";
  train(0, options + "--data a --stop-after 2");
  train(0, options + "--data a b --data-weights 1,1 --stop-after 4");
  EXPECT_THAT(train(0, options + "--data b a --data-weights 0 1").err,
              HasSubstr("--data-weights was"));
  std::map<std::string, int> visits;
  for (int step = 1; step <= 6; ++step) {
    for (const Json& sequence : sequences_of("run", step)) ++visits[sequence.dump()];
  }
  EXPECT_EQ(visits.size(), 12);
}

TEST_F(Data, EvalOfPackedDocumentsIsThatOfEachAlone) {
  const auto evaluated = [&](int ranks, const std::string& options) {
    return Json::parse(
        in_folder(ranks, fmt::format("eval --json --model {} {}", fixture("parity/start"), options))
            .out);
  };
  double loss = 0;
  Index tokens = 0;
  for (const auto& [name, length] : {std::pair("00", 3), {"01", 10}, {"02", 17}, {"04", 8}}) {
    const Json alone = evaluated(0, fmt::format("--data a/{}.txt --seq-len {}", name, length - 1));
    loss += alone["loss"].get<double>() * (length - 1);
    tokens += length - 1;
  }
  const Json packed = evaluated(2, "--data 'a/0[0124].txt' --seq-len 16 --packing documents");
  EXPECT_EQ(packed["tokens"], tokens);
  EXPECT_NEAR(packed["loss"], loss / static_cast<double>(tokens), 1e-6);
}

TEST_F(Data, D9D10StepsWithoutATargetInOldShardsAreToldOfAndFailNothing) {
  std::string mask(100, '\0');
  mask[20] = 1;
  folder.write("old.bin", llmq_file(Ids(800, 7), mask));
  const Outcome outcome = train(0,
                                "--data old.bin --out run --val-fraction 0 --no-shuffle "
                                "--global-batch 1 --steps 20 --max-skips 3");
  EXPECT_THAT(outcome.err, HasSubstr("step 1 has no target"));
  for (const Json& step : read_metrics(folder / "run")) {
    EXPECT_EQ(step["loss"].is_null(), step["step"] != 11);
    EXPECT_EQ(step["target_tokens"], step["step"] == 11 ? 1 : 0);
    EXPECT_NEAR(step["tokens_per_s"].get<double>() * step["step_ms"].get<double>(), 16'000, 1e-6);
  }
}

TEST_F(Data, D7D11D13AsPeopleNameIt) {
  EXPECT_THAT(train(0, "--data a b --out first").err, HasSubstr("--data-weights"));
  folder.write(".job.toml", "data = ['~']\nout = '~/a/run'\nresume = true\neval-every = 1e3");
  EXPECT_THAT(train(0, "--config .job.toml --stop-after 2").out, HasSubstr("in 60 file(s)"));
  EXPECT_THAT(train(0, "--config .job.toml").out,
              AllOf(HasSubstr("in 60 file(s)"), HasSubstr("resuming")));
  EXPECT_EQ(sequences_of("a/run", 3).size(), 5);
}

TEST_F(Data, WhatCannotBeTrainedOnIsRefusedWithTheCure) {
  folder.write("my table.parquet", "PAR1\x15\x04PAR1");
  folder.write("old.bin", llm_c_file(Ids(800, 7), 2));
  std::string key;
  for (int part = 0; part < 100'000; ++part) key += "a.'b,'.";
  folder.write("deep.toml", key + "c = 1");
  const std::map<std::string, std::string> cases{
      {"--data 'my table.parquet'",
       "`lockstep-tokenize --model openai-community/gpt2 --out tokens 'my table.parquet'`"},
      {"--data old.bin --packing documents", "old.bin does not say where its documents start"},
      {"--data a b --data-weights 1", "1 weight(s), and --data 2 argument(s)"},
      {"--data a b --data-weights 0 0", "not all 0"},
      {"--data a b --data-weights 1 nan", "must be finite"},
      {"--data a --config deep.toml", "the limit of 16 dotted parts"}};
  for (const auto& [options, cause] : cases)
    EXPECT_THAT(train(0, options + " --out run", 2).err, HasSubstr(cause));
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
}

}  // namespace
}  // namespace lockstep::test
