#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <fstream>
#include <set>

#include "io/corpus.hpp"
#include "io/json.hpp"
#include "io/safetensors.hpp"
#include "support/files.hpp"
#include "train/data/sequences.hpp"
#include "train/sampler.hpp"

namespace lockstep::test {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string safetensors_of(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

TEST(Safetensors, WhatIsWrittenIsReadBack) {
  const TempFolder folder;
  const std::array<float, 5> values{1, 2, 3, 4, 5};
  folder.write("a", safetensors_header({{"matrix", DType::fp32, {2, 2}},
                                        {"empty", DType::fp32, {0, 3}},
                                        {"scalar", DType::fp32, {}}}) +
                        std::string(reinterpret_cast<const char*>(values.data()), sizeof values));
  const SafetensorsReader reader(folder / "a");
  EXPECT_THAT(reader.read("matrix"), ElementsAre(1, 2, 3, 4));
  std::array<float, 2> part{};
  reader.read("matrix", 1, part);
  EXPECT_THAT(part, ElementsAre(2, 3));
  EXPECT_THAT(reader.read("empty"), ElementsAre());
  EXPECT_THAT(reader.read("scalar"), ElementsAre(5));
  EXPECT_EQ(reader.entries().at("matrix").bytes.begin % 8, 0);
  EXPECT_THAT(read_file(folder / "a"), HasSubstr(R"("__metadata__":{"format":"pt"})"));
}

TEST(Safetensors, ReadsUnalignedSixteenBitTensors) {
  const TempFolder folder;
  const SafetensorsReader reader(
      folder.write("a", safetensors_of(R"({"u":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
                                       R"("b":{"dtype":"BF16","shape":[1],"data_offsets":[1,3]},)"
                                       R"("h":{"dtype":"F16","shape":[3],"data_offsets":[3,9]}})",
                                       "x\xc0\xbf\x00\x3e\x01\x80\x00\x7c"s)));
  EXPECT_THAT(reader.read("b"), ElementsAre(-1.5F));
  EXPECT_THAT(reader.read("h"), ElementsAre(1.5F, -0x1p-24F, INFINITY));
  EXPECT_THAT(rejection_of([&] { reader.read("u"); }), HasSubstr("u is U8"));
}

TEST(Safetensors, S12ReadsPastFourGibibytes) {
  const TempFolder folder;
  const std::string start = safetensors_of(
      R"({"hole":{"dtype":"U8","shape":[4294967301],"data_offsets":[0,4294967301]},)"
      R"("last":{"dtype":"F32","shape":[1],"data_offsets":[4294967301,4294967305]}})",
      "");
  std::ofstream(folder / "a", std::ios::binary)
      .write(start.data(), std::ssize(start))
      .seekp(4294967301, std::ios::cur)
      .write("\x00\x00\x40\x40", 4);
  EXPECT_THAT(SafetensorsReader(folder / "a").read("last"), ElementsAre(3));
}

TEST(Safetensors, NamesTheFileAndTheFault) {
  const auto entry = [](const std::string& shape, const std::string& offsets) {
    return R"({"w":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}";
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "too short"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
      {"PK\x03\x04 and so on", "zip archive"},
      {"some other kind of file", "the limit is 100000000"},
      {safetensors_of(entry("[4294967296,4294967296]", "[0,4]"), "1234"), "has 4 bytes"},
      {safetensors_of("{}  ", "").substr(0, 10), "cut short"},
      {safetensors_of("{", ""), "not valid JSON"},
      {safetensors_of("[]", ""), "expected a JSON object"},
      {safetensors_of(std::string(100'000, '['), ""), "nested"},
      {safetensors_of(R"({"w":3})", ""), "needs a dtype"},
      {safetensors_of(entry("[-1]", "[0,4]"), "1234"), "needs a dtype"},
      {safetensors_of(entry("[2]", "[0,8]"), "1234"), "cut short"},
      {safetensors_of(entry("[1]", "[4,8]"), "12345678"), "gap"},
      {safetensors_of(entry("[1]", "[0,4]"), "12345"), "follow the last tensor"},
      {safetensors_of(entry("[2]", "[0,4]"), "1234"), "has 4 bytes"},
      {safetensors_of("{}", ""), "has no tensor w"}};
  for (const auto& [bytes, cause] : cases) {
    const TempFolder folder;
    const std::string path = folder.write("bad", bytes);
    EXPECT_THAT(rejection_of([&] { SafetensorsReader(path).read("w"); }),
                AllOf(HasSubstr(path), HasSubstr(cause)));
  }
}

TEST(Json, IsRefusedAtALimitBeforeItsEndIsRead) {
  const auto rejection = [](const std::string& start) {
    return rejection_of(
        [&] { parse_json_object(start + " not JSON", "f", {100, 5, 2, "tensors"}); });
  };
  EXPECT_THAT(rejection(R"({"a":{"x":1,"y":2},"b":1)"), HasSubstr("not valid JSON"));
  EXPECT_THAT(rejection(R"({"a":1,"b":1,"c":)"), HasSubstr("limit of 2 tensors"));
  EXPECT_THAT(rejection(R"({"a":[1,2,3,4,)"), HasSubstr("limit of 5 JSON values"));
  EXPECT_THAT(rejection(std::string(100, ' ')), HasSubstr("the limit is 100"));
}

std::string text_of(const Corpus& corpus) {
  std::vector<Token> tokens(corpus.size());
  corpus.read(0, tokens);
  return {tokens.begin(), tokens.end()};
}

TEST(Corpus, JoinsFilesFoldersAndGlobsInOrderOfName) {
  const TempFolder folder;
  folder.write("b.txt", "bb");
  folder.write("a [1].txt", "a");
  folder.write("empty.txt", "");
  folder.write("sub/c.md", "c\xc3\xa9");
  folder.write(".hidden", "no");
  folder.write(".git/config", "no");
  std::filesystem::create_directory_symlink(".", folder / "sub/circle");
  EXPECT_EQ(text_of(Corpus({folder.path()}, 256)), "abbc\xc3\xa9");
  EXPECT_EQ(text_of(Corpus({folder / "sub", folder / "*.txt", folder / "a [1].txt"}, 256)),
            "c\xc3\xa9"
            "abba");

  std::array<Token, 3> tokens{};
  Corpus({folder.path()}, 256).read(2, tokens);
  EXPECT_THAT(tokens, ElementsAre('b', 'c', 0xc3));
}

TEST(Corpus, D1TwoStarsMatchAtAnyDepthAndEachFileOnce) {
  const TempFolder folder;
  for (const char* name :
       {"t/a.txt", "t/b[1]/b.txt", "t/c/d/c.txt", "t/c/d/e/d.txt", "t/c/README.md"})
    folder.write(name, std::filesystem::path(name).filename().string().substr(0, 1));
  EXPECT_EQ(text_of(Corpus({folder / "t/**/*.txt"}, 256)), "abcd");
  EXPECT_EQ(text_of(Corpus({folder / "**/d/**/*.txt"}, 256)), "cd");
  EXPECT_EQ(text_of(Corpus({folder / "t/**"}, 256)), "abRcd");
}

TEST(Corpus, D7WhatARunHasWrittenIsNeverData) {
  const TempFolder folder;
  folder.write("a.txt", "a");
  for (const char* name : {"run/metrics.jsonl", "run/checkpoints/step-00000001/extra",
                           "old/metrics.jsonl", "old/batches.jsonl", "old/notes.txt"})
    folder.write(name, "no");
  for (const std::vector<std::string>& paths :
       {std::vector{folder.path()}, {folder / "**/*"}, {folder / "a.txt", folder / "run"}})
    EXPECT_EQ(text_of(Corpus(paths, 256, RawFormat::automatic, {}, folder / "run")), "a");
  folder.write("run/input.txt", "i");
  EXPECT_EQ(text_of(Corpus({folder / "run"}, 256, RawFormat::automatic, {}, folder / "run/")), "i");
}

TEST(Corpus, ReadsLargeFilesAsItDoesSmallOnes) {
  const TempFolder folder;
  const std::string text = std::string(100'000, 'a') + "end";
  EXPECT_EQ(text_of(Corpus({folder.write("large", text), folder.write("small", "!")}, 256)),
            text + "!");
}

TEST(Corpus, RefusesWhatIsNotTextForTheModel) {
  const TempFolder folder;
  std::filesystem::create_directory(folder / "void");
  const std::vector<std::pair<std::string, std::string>> cases{
      {folder / "missing", "No such file"},
      {folder / "*.none", "no file matches"},
      {folder / "void", "holds no files"},
      {folder.write("wide", "\xff\xfeh\0i\0"s), "UTF-16"},
      {folder.write("packed", "\x1f\x8b\x08"), "gzip"},
      {folder.write("odd", "a\0b"s), "binary"},
      {folder.write("accent", "ab\xe9"), "byte 233 at offset 2"}};
  for (const auto& [path, cause] : cases) {
    EXPECT_THAT(rejection_of([&] { Corpus({path}, 128); }),
                AllOf(HasSubstr(path), HasSubstr(cause)));
  }
}

TEST(Windows, EachEpochVisitsEveryWindowOnceInAnOrderOfItsOwn) {
  const TempFolder folder;
  std::string counting;
  for (char byte = 1; byte < 127; ++byte) counting += byte;
  const auto corpus = std::make_shared<const Corpus>(std::vector{folder.write("a", counting)}, 256);
  const auto starts = [](const Sequences& windows, Index epoch) {
    std::vector<Token> found;
    for (Index i = 0; i < windows.count(); ++i) {
      std::array<Token, 2> inputs{};
      std::array<Token, 2> targets{};
      windows.read(epoch * windows.count() + i, {inputs, targets});
      EXPECT_THAT(targets, ElementsAre(inputs[0] + 1, inputs[0] + 2));
      found.push_back(inputs[0]);
    }
    return found;
  };
  EXPECT_THAT(starts(Sequences({corpus, {10, 17}, 2}), 1), ElementsAre(11, 13, 15));
  EXPECT_THAT(starts(Sequences({corpus, {10, 16}, 2}), 0), ElementsAre(11, 13));
  EXPECT_THAT(starts(Sequences({corpus, {10, 31}, 2}).thinned_to(4), 0),
              ElementsAre(11, 15, 21, 25));
  EXPECT_THAT(starts(Sequences({corpus, {10, 16}, 2}).thinned_to(4), 0), ElementsAre(11, 13));

  const std::vector<Token> in_order = starts(Sequences({corpus, {0, 126}, 2}), 0);
  const Sequences shuffled({corpus, {0, 126}, 2}, Random(1));
  EXPECT_THAT(starts(shuffled, 1), testing::UnorderedElementsAreArray(in_order));
  EXPECT_EQ((std::set{in_order, starts(shuffled, 0), starts(shuffled, 1)}).size(), 3);
}

TEST(Sampler, DrawsInProportion) {
  const std::vector<float> logits{std::log(0.2F), std::log(0.5F), std::log(0.3F)};
  const auto shares = [&](const Sampling& sampling) {
    std::vector<int> counts(3);
    for (int i = 0; i < 760; ++i) ++counts[draw_token(logits, sampling, (i + 0.5) / 760)];
    return counts;
  };
  EXPECT_THAT(shares({.temperature = 1}), ElementsAre(152, 380, 228));
  EXPECT_THAT(shares({.temperature = 0.5}), ElementsAre(80, 500, 180));
  EXPECT_THAT(shares({.temperature = 1, .top_k = 2}), ElementsAre(0, 475, 285));
  EXPECT_THAT(shares({.temperature = 0}), ElementsAre(0, 760, 0));
}

}  // namespace
}  // namespace lockstep::test
