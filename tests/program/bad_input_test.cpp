// Bad input ends every rank with status 2 and one message, and leaves no file behind.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>

#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class BadInput : public testing::Test {
 protected:
  void expect_refusal(const std::string& arguments, const std::vector<std::string>& words) const {
    SCOPED_TRACE(arguments);
    // The wrapper reports each rank's own status, where mpirun would give only the first.
    const std::string launcher =
        program_on(2, R"(--bind-to none sh -c '"$0" "$@"; echo status $?')");
    const Outcome outcome = run_shell(launcher + " " + arguments);
    EXPECT_EQ(outcome.out, "status 2\nstatus 2\n");
    for (const std::string& word : words)
      EXPECT_THAT(outcome.messages(), ElementsAre(HasSubstr(word)));
    EXPECT_FALSE(std::filesystem::exists(run));
  }

  void expect_train_refusal(const std::string& options,
                            const std::vector<std::string>& words) const {
    expect_refusal(tiny_run(run) + " " + options, words);
  }

  void expect_data_refusal(const std::string& file, const std::string& cause) const {
    expect_refusal(fmt::format("train --data {} --out {}", shell_quoted(file), shell_quoted(run)),
                   {file, cause});
  }

  const TempFolder folder;
  const std::string run = folder / "run";
};

TEST_F(BadInput, Options) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"--lr nan", "finite"},
      {"--lr -1", "not negative"},
      {"--lr fast", "a number"},
      {"--min-lr 1", "exceeds"},
      {"--beta1 -0.1", "at least 0"},
      {"--beta2 1", "below 1"},
      {"--eps 0", "positive"},
      {"--eps 1e-60", "fp32"},
      {"--weight-decay inf", "finite"},
      {"--clip -1", "positive"},
      {"--loss-scale 0", "positive"},
      {"--global-batch 0", "at least 1"},
      {"--micro-batch 0", "at least 1"},
      {"--steps 1.5", "whole number"},
      {"--steps 99999999999999999999", "out of range"},
      {"--warmup -1", "negative"},
      {"--seq-len 49", "context of 48"},
      {"--val-fraction 1", "below 1"},
      {"--eval-tokens -1", "at least 0"},
      {"--eval-tokens 3", "less than one sequence"},
      {"--disable-fast-paths gelu", "gelu-epilogue"},
      {"--nondeterministic-attention --reduce ordered", "same bits"},
      {"--dtype fp8", "fp32|bf16|fp16"},
      {"--device cuda", "CUDA"},
      {"--keep -1", "at least 0"},
      {"--stop-after 0", "at least 1"},
      {"--time-limit 0", "positive"},
      {"--compare-every -1", "negative"},
      {"--threads -1", "from 1"},
      {"--timeout 0", "positive"},
      {"--model nanno", "not a preset"},
      {"--config absent.toml", "absent.toml"},
      {"--colour", "not expected"}};
  for (const auto& [option, cause] : cases) {
    expect_train_refusal(option, {option.substr(0, option.find(' ')), cause});
  }
  expect_train_refusal("--out --json", {"--out needs a value"});
}

TEST_F(BadInput, ConfigFiles) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"rate = 1", "'rate'"},        {"dtype = ''", "empty"}, {"lr = 0,001", "line 1"},
      {"lr = [1, 2]", "not a list"}, {"\nlr", "line 2"},      {"[eval]\nlr = 1", "[eval]"}};
  for (const auto& [text, cause] : cases) {
    expect_train_refusal("--config " + shell_quoted(folder.write("a.toml", text)),
                         {"a.toml", cause});
  }
}

TEST_F(BadInput, Commands) {
  expect_refusal("", {"no command"});
  expect_refusal("trian", {"trian"});
  expect_refusal("train --out " + shell_quoted(run), {"--data", "required"});
  expect_refusal("eval --model nano --data x", {"--model", "no weights"});
  expect_refusal("sample --prompt \xc3\xa9 --model " + shell_quoted(fixture("parity/start")),
                 {"--prompt", "vocabulary"});
  expect_refusal("doctor --bytes 0", {"--bytes", "positive"});
  expect_refusal("bench step --params 1000000000000000", {"--params", "memory"});
}

TEST_F(BadInput, Data) {
  expect_data_refusal(folder / "absent.txt", "No such file");
  expect_data_refusal(folder.write("empty.txt", ""), "too short");
  expect_data_refusal(folder.write("short.txt", std::string(64, 'a')), "too short");
  expect_data_refusal(folder.write("little.txt", std::string(200, 'a')), "--val-fraction");
}

TEST_F(BadInput, AModelTooLargeForMemory) {
  const std::string config =
      folder.write("config.json", R"({"model_type": "gpt2", "n_embd": 24576, "n_layer": 100})");
  expect_train_refusal("--model " + shell_quoted(config), {config, "too large for memory"});
}

TEST_F(BadInput, DamagedWeights) {
  const std::string weights = read_file(fixture("parity/start/model.safetensors"));
  const std::string option = "--model " + shell_quoted(folder / "model");
  folder.write("model/config.json", read_file(fixture("parity/start/config.json")));
  expect_train_refusal(option, {"model.safetensors", "No such file"});
  folder.write("model/model.safetensors", weights.substr(0, weights.size() - 4));
  expect_train_refusal(option, {"model.safetensors", "cut short"});
  folder.write("model/model.safetensors",
               weights.substr(0, weights.size() - 4) + "\xff\xff\xff\x7f");
  expect_train_refusal(option, {"model.safetensors", "is nan"});
}

TEST_F(BadInput, AnOutThatHoldsARunOrIsAFile) {
  const std::string earlier = folder / "earlier";
  ASSERT_EQ(run_program(0, tiny_run(earlier)).status, 0);
  const auto contents = [&] {
    return run_shell("find " + shell_quoted(earlier) + " -type f -exec cksum {} + | sort").out;
  };
  const std::string before = contents();
  expect_refusal(tiny_run(earlier), {"--out", earlier, "already holds a run"});
  expect_refusal(tiny_run(earlier + "/summary.json"), {"--out", "not a folder"});
  expect_refusal(tiny_run(earlier + "/summary.json/run"), {"--out", "cannot create"});
  EXPECT_EQ(contents(), before);
}

}  // namespace
}  // namespace lockstep::test
