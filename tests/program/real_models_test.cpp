// Models and token files as other programs leave them.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>

#include "program/program.hpp"
#include "support/token_files.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Pretrained : public testing::Test {
 protected:
  /// As Hugging Face's tools lay it out.
  Pretrained() {
    namespace fs = std::filesystem;
    folder.write("hub/models--a--llama/refs/main", "abc");
    folder.write("hub/models--a--llama/snapshots/abc/tokenizer.json", "{\"a\": 1}");
    folder.write("hub/models--a--llama/snapshots/abc/tokenizer_config.json",
                 R"({"extra_special_tokens": ["<a>"], "tokenizer_class": "TokenizersBackend"})");
    for (const auto& file : fs::directory_iterator(fixture("parity/llama/start")))
      fs::create_symlink(
          file, fs::path(folder / "hub/models--a--llama/snapshots/abc") / file.path().filename());
  }

  Outcome run(int ranks, const std::string& arguments) const {
    return run_shell(
        fmt::format("cd {} && env -u HF_HUB_CACHE -u HUGGINGFACE_HUB_CACHE HF_HOME=. {} {}",
                    shell_quoted(folder.path()), program_on(ranks), arguments));
  }

  Json eval(const std::string& model, const std::string& data) const {
    const Outcome outcome =
        run(0, fmt::format("eval --json --seq-len 40 --model {} --data {}", model, data));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out);
  }

  const TempFolder folder;
  const std::string text = read_file(fixture("parity/text.txt"));
  const Ids ids{text.begin(), text.end()};
};

TEST_F(Pretrained, AModelFromTheCacheIsTunedOnShardsAndExportedWithItsTokenizer) {
  folder.write("tokens/0.bin", llm_c_file({ids.begin(), ids.begin() + 1001}, 2));
  folder.write("tokens/1.bin", little_endian({ids.begin() + 1001, ids.end()}, 2));
  const double before = Json::parse(read_file(fixture("parity/llama/expected.json")))["start_loss"];
  EXPECT_NEAR(eval("a/llama", "tokens")["loss"], before, 1e-5);

  const std::string train =
      "train --model a/llama --data tokens --val-data tokens --seq-len 40 --steps 6 --warmup 0 "
      "--out run --resume";
  ASSERT_EQ(run(2, train + " --stop-after 3").status, 0);
  const Outcome outcome = run(2, train + " --recompute");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.messages(),
              ElementsAre(HasSubstr("--data: tokens/1.bin has no header"), HasSubstr("--val-data"),
                          HasSubstr("0.bin is in both")));
  const double after = read_summary(folder / "run")["val_loss"];
  EXPECT_LT(after, before);
  EXPECT_NEAR(eval("run/model", "tokens")["loss"], after, 1e-5);
  EXPECT_EQ(read_file(folder / "run/model/tokenizer.json"), "{\"a\": 1}");
  EXPECT_EQ(
      Json::parse(read_file(folder / "run/model/tokenizer_config.json")),
      Json::parse(
          R"({"additional_special_tokens": ["<a>"], "tokenizer_class": "PreTrainedTokenizerFast"})"));
}

TEST_F(Pretrained, MasksSplitTheLossBetweenThem) {
  const auto summed = [&](char bits) {
    folder.write("masked", llmq_file(ids, std::string((ids.size() + 7) / 8, bits)));
    const Json result = eval("a/llama@abc", "masked");
    return std::pair{result["loss"].get<double>() * result["tokens"].get<double>(),
                     result["tokens"].get<int>()};
  };
  const auto [whole, count] = summed('\xff');
  const auto [part, part_count] = summed('\x01');
  EXPECT_EQ(8 * part_count, count);
  EXPECT_NEAR(part + summed('\xfe').first, whole, 1e-6 * whole);
  folder.write("masked", llmq_file(ids, std::string((ids.size() + 7) / 8, 0)));
  EXPECT_THAT(run(0, "eval --model a/llama --data masked").err, HasSubstr("drops them all"));
}

TEST_F(Pretrained, RefusalsGiveTheCommandToRun) {
  folder.write("my text.txt", text);
  const Outcome raw = run(2, "train --model a/llama --data 'my text.txt' --out run");
  EXPECT_EQ(raw.status, 2);
  EXPECT_THAT(
      raw.messages(),
      ElementsAre(HasSubstr("`lockstep-tokenize --model a/llama --out tokens 'my text.txt'`")));
  const Outcome absent = run(0, "eval --model a/other --data x");
  EXPECT_EQ(absent.status, 2);
  EXPECT_THAT(absent.err, AllOf(HasSubstr("./hub"), HasSubstr("hf download a/other")));
}

}  // namespace
}  // namespace lockstep::test
