// LoRA, dropout, and checkpoints as models. tests/python/test_models.py has their oracles.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class FineTuning : public testing::Test {
 protected:
  FineTuning() {
    std::filesystem::copy(fixture("parity/start"), folder / "base");
    std::filesystem::copy(fixture("parity/text.txt"), folder / "text.txt");
  }

  Outcome run(int ranks, const std::string& arguments) const {
    return run_shell(
        fmt::format("cd {} && {} {}", shell_quoted(folder.path()), program_on(ranks), arguments));
  }
  Json json_of(int ranks, const std::string& arguments) const {
    const Outcome outcome = run(ranks, arguments + " --json");
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out);
  }
  double loss_of(const std::string& model) const {
    return json_of(0, "eval --data text.txt --model " + model)["loss"];
  }
  void expect_refusal(const std::string& arguments, const std::string& cause) const {
    const Outcome outcome = run(0, arguments);
    EXPECT_EQ(outcome.status, 2) << arguments;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
  /// Its last byte of weights, which no sample of the first ones sees.
  void damage(const std::string& name, int from_end = 4) const {
    std::fstream file(folder / name, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(-from_end, std::ios::end).get();
    file.seekp(-from_end, std::ios::end).put(static_cast<char>(byte ^ 1));
  }

  const TempFolder folder;
  const std::string train = "train --model base --data text.txt --steps 4 --warmup 0 --lr 1e-2 ";
};

TEST_F(FineTuning, LoraAndDropoutGiveTheSameBitsAtAnyRankCountStageAndRecomputation) {
  for (const char* more : {"", "--lora-rank 2", "--lora-rank 3 --optimizer muon --dtype bf16"}) {
    const std::string job = train + "--reduce ordered --dropout 0.1 --resume " + more;
    const Json alone = json_of(0, job + " --out a");
    json_of(3, job + " --out b --zero 3 --recompute --stop-after 2");
    EXPECT_EQ(json_of(2, job + " --out b --zero 2 --recompute-light")["state_hash"],
              alone["state_hash"]);
    EXPECT_EQ(read_file(folder / "a/model/model.safetensors"),
              read_file(folder / "b/model/model.safetensors"));
    EXPECT_NE(json_of(0, job + " --out c --dropout 0")["state_hash"], alone["state_hash"]);
    for (const char* out : {"a", "b", "c"}) std::filesystem::remove_all(folder / out);
  }
}

TEST_F(FineTuning, ACheckpointHoldsTheAdapterAloneAndKnowsItsBase) {
  const Json summary =
      json_of(2, train + "--out run --lora-rank 2 --lora-targets c_fc --stop-after 2");
  EXPECT_EQ(summary["trained_parameters"], 2 * 2 * (24 + 96));
  const std::string checkpoint = "run/checkpoints/step-00000002";
  EXPECT_EQ(Json::parse(read_file(folder / (checkpoint + "/manifest.json")))["parameters"].size(),
            4);
  const double loss = loss_of("run/model");
  EXPECT_NE(loss, loss_of("base"));
  EXPECT_EQ(loss_of("run/adapter"), loss);
  EXPECT_EQ(loss_of(checkpoint), loss);
  EXPECT_NEAR(loss_of("run/model --dtype bf16"), loss, 0.02);
  EXPECT_NE(loss_of("run/model --dtype bf16"), loss);

  std::filesystem::rename(folder / "base", folder / "moved");
  expect_refusal("export --out new " + checkpoint, "--base");
  EXPECT_EQ(loss_of(checkpoint + " --base moved"), loss);
  std::filesystem::rename(folder / "moved", folder / "base");
  damage("base/model.safetensors");
  expect_refusal("export --out new run/adapter", "other weights");
  expect_refusal("train --resume --out run", "of another model");
  EXPECT_FALSE(std::filesystem::exists(folder / "new"));
}

TEST_F(FineTuning, BadOptionsAreNamed) {
  const std::string job = train + "--out run ";
  expect_refusal(job + "--lora-rank 2 --lora-targets c_fc,q_proj", "They are c_attn, c_fc, c_proj");
  expect_refusal(job + "--lora-rank 2 --lora-targets proj", "'proj' matches no");
  expect_refusal(job + "--lora-alpha 2", "need --lora-rank");
  expect_refusal(job + "--lora-rank -1", "--lora-rank must be");
  expect_refusal(job + "--lora-rank 2 --lora-alpha nan", "--lora-alpha must be");
  expect_refusal(job + "--lora-rank 2 --model nano", "has no weights");
  expect_refusal(job + "--dropout 1", "--dropout must be");
  expect_refusal(job + "--dropout 0,1", "config, takes a number");
  expect_refusal(job + "--tokenizer base", "found no tokenizer.json");
  expect_refusal(job + "--model base/model.safetensors", "give its folder");
  expect_refusal("sample --model base --chat --prompt a", "chat template");
  expect_refusal("export base --out base", "new or empty");
  expect_refusal("export base --out new --adapter", "not trained with LoRA");
  expect_refusal("export --out new " + shell_quoted(fixture("checkpoint-v1/library")),
                 "not written by lockstep train");
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
}

TEST_F(FineTuning, ACheckpointExportsAsItsRunDidUnlessItIsDamaged) {
  json_of(2,
          train + "--out run --dtype bf16 --model " + shell_quoted(fixture("parity/llama/start")));
  ASSERT_EQ(run(3, "export run/checkpoints/step-00000004 --out new").status, 0);
  for (const std::string name : {"/config.json", "/model.safetensors"})
    EXPECT_EQ(read_file(folder / ("new" + name)), read_file(folder / ("run/model" + name)));
  expect_refusal("export run --out other", "is a run's folder");

  const std::string state = "run/checkpoints/step-00000004/state-00000.safetensors";
  const std::string bytes = read_file(folder / state);
  damage(state, static_cast<int>(bytes.size() - bytes.find("}}") - 100));
  const Outcome outcome = run(2, "export run/checkpoints/step-00000004 --out other");
  EXPECT_THAT(outcome.messages(),
              ElementsAre(AllOf(HasSubstr("state-00000"), HasSubstr("checksum"))));
}

TEST_F(FineTuning, ACheckpointOfTheFirstReleaseIsAModel) {
  const std::string old = fixture("checkpoint-v1/step-00000002");
  json_of(0,
          fmt::format("train --data text.txt --model {} --resume-from {} --out run --stop-after 2",
                      shell_quoted(fixture("checkpoint-v1/config.json")), shell_quoted(old)));
  EXPECT_EQ(loss_of(shell_quoted(old)), loss_of("run/model"));
}

TEST_F(FineTuning, AStoredRunOfLoraOnAMixtureGoesOnAsItDid) {
  std::filesystem::copy(fixture("lora-v1"), folder.path(),
                        std::filesystem::copy_options::recursive);
  const std::string base = shell_quoted(fixture("../released/0.1.0/stored/run/model"));
  // All figures are from the run that wrote it.
  for (const char* model : {"adapter", "checkpoint"}) {
    EXPECT_NEAR(json_of(0, fmt::format("eval --data a --model {} --base {}", model, base))["loss"],
                4.949919, 1e-5);
  }
  ASSERT_EQ(run(0, "export checkpoint --out new --base " + base).status, 0);
  EXPECT_EQ(read_file(folder / "new/tokenizer.json"), read_file(folder / "adapter/tokenizer.json"));

  const std::string job =
      "train --resume-from checkpoint --resume --out run --data a b --data-weights 3 1 --tokenizer "
      "adapter --seq-len 8 --global-batch 4 --tokens 128 --lr 3e-2 --warmup 0 --lora-rank 2 "
      "--lora-alpha 3 --lora-targets q_proj,down_proj --noise-scale --reduce ordered --model " +
      base;
  EXPECT_EQ(json_of(2, job + " --stop-after 2")["state_hash"], "f92147cf7484995d95d3b1e2295ad97b");
  EXPECT_NEAR(json_of(3, job)["val_loss"], 5.084872, 1e-5);
  EXPECT_NEAR(read_metrics(folder / "run").back()["noise_scale"], 19.0949, 1e-2);
}

TEST_F(FineTuning, D15ATerminalIsShownControlCharactersAsText) {
  const std::string sample =
      fmt::format("{} sample --tokens 0 --model {} --prompt \"$(printf 'a\\033[2J')\"",
                  program_on(0), shell_quoted(folder / "base"));
  EXPECT_EQ(run_shell(sample).out, "a\033[2J\n");
  EXPECT_THAT(run_shell("TERM=xterm script -qec " + shell_quoted(sample) + " /dev/null").out,
              HasSubstr("a\\x1b[2J"));
}

}  // namespace
}  // namespace lockstep::test
