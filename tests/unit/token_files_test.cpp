#include "support/token_files.hpp"

#include <gmock/gmock.h>

#include <fstream>
#include <map>

#include "support/files.hpp"
#include "train/data/sequences.hpp"

namespace lockstep::test {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

Ids ids_in(const Corpus& corpus) {
  std::vector<Token> tokens(corpus.size());
  corpus.read(0, tokens);
  return {tokens.begin(), tokens.end()};
}

TEST(TokenFiles, EveryFormatIsToldByItsContent) {
  const Ids ids{640, 0, 65535, 7};  // The first has the bytes that open a pickle.
  const Ids wide{1, 128255, 0};
  const std::vector<std::pair<std::string, Ids>> cases{
      {llm_c_file(ids, 2), ids},
      {llm_c_file(wide, 4), wide},
      {llm_c_file({}, 2), {}},
      {llmq_file(wide), wide},
      {llmq_file(wide, "\x05"), wide},
      {little_endian(ids, 2), ids},
      {numpy_file("<u2", "4,", little_endian(ids, 2)), ids},
      {numpy_file("<u2", "2, 2", little_endian(ids, 2)), ids},
      {numpy_file("<i2", "1,", little_endian({640}, 2)), {640}},
      {numpy_file("<i4", "3,", little_endian(wide, 4), 2), wide},
      {numpy_file("<u4", "3,", little_endian(wide, 4), 3), wide},
      {numpy_file("<i8", "3,", little_endian(wide, 8)), wide}};
  for (const auto& [bytes, expected] : cases) {
    const TempFolder folder;
    EXPECT_EQ(ids_in(Corpus({folder.write("misleading.txt", bytes)}, 128256)), expected);
  }
}

TEST(TokenFiles, OneWithNoHeaderGoesByItsNameOrTheOption) {
  const TempFolder folder;
  EXPECT_THAT(ids_in(Corpus({folder.write("A.BIN", "ab")}, 65536)), ElementsAre(0x6261));
  EXPECT_THAT(ids_in(Corpus({folder / "A.BIN"}, 256, RawFormat::text)), ElementsAre('a', 'b'));
  const Ids ids(100, 70000);
  for (const auto& [format, width] : {std::pair{RawFormat::uint32, 4}, {RawFormat::int64, 8}}) {
    const std::string path = folder.write("wide.bin", little_endian(ids, width));
    EXPECT_EQ(ids_in(Corpus({path}, 70001, format)), ids);
    EXPECT_THAT(rejection_of([&] { Corpus({path}, 70001); }), HasSubstr("wider than uint16"));
  }
}

TEST(TokenFiles, ShardsJoinPastEmptyOnesAndLinksButNotWithText) {
  const TempFolder folder;
  folder.write("d\xc3\xa9j\xc3\xa0 vu/0.bin", llm_c_file({1, 2}, 2));
  folder.write("d\xc3\xa9j\xc3\xa0 vu/1.bin", "");
  std::filesystem::create_symlink(folder.write(".blob", llmq_file({3})), folder / "link.NPY");
  EXPECT_THAT(ids_in(Corpus({folder.path()}, 4)), ElementsAre(1, 2, 3));
  const std::string text = folder.write("notes.md", "\x01");
  EXPECT_THAT(rejection_of([&] { Corpus({folder.path()}, 4); }),
              AllOf(HasSubstr(text), HasSubstr("one kind")));
}

std::vector<Index> starts_in(const Corpus& corpus, Range tokens) {
  std::vector<Index> starts;
  corpus.find_document_starts(tokens, starts);
  return starts;
}

TEST(TokenFiles, D6MegatronsPairIsReadByFolderFileOrPrefix) {
  const TempFolder folder;
  const Ids ids{70000, 1, 2, 3, 4, 5};
  folder.write("a.b.bin", little_endian(ids, 4));
  const std::string index = megatron_index(4, 4, {2, 1, 3}, {0, 2, 3});
  folder.write("a.b.idx", index);
  for (const char* name : {"", "a.b", "a.b.bin", "a.b.idx", "*"}) {
    const Corpus corpus({folder / name}, 70001);
    EXPECT_EQ(ids_in(corpus), ids) << name;
    EXPECT_THAT(starts_in(corpus, {1, 6}), ElementsAre(0, 3));
  }
  for (const std::string& damaged :
       {index.substr(0, 40), megatron_index(6, 4, {6}, {0, 1}), megatron_index(4, 4, {5}, {0, 1}),
        megatron_index(4, 4, {2, 1, 3}, {0, 2, 1, 3}), "other"s}) {
    const std::string path = folder.write("a.b.idx", damaged);
    EXPECT_THAT(rejection_of([&] { starts_in(Corpus({folder.path()}, 70001), {0, 6}); }),
                HasSubstr(path));
  }
  // As uint16 it would be within the vocabulary.
  folder.write("a.b.bin", little_endian({-1}, 2));
  folder.write("a.b.idx", megatron_index(3, 2, {1}, {0, 1}));
  EXPECT_THAT(rejection_of([&] { Corpus({folder.path()}, 70001); }), HasSubstr("id -1"));
}

TEST(TokenFiles, DocumentsGoOnOnlyInTheShardThatFollowsTheirOwn) {
  const std::string folder = fixture("shards-v1/text/");
  const Corpus whole({folder}, 256);
  EXPECT_THAT(ids_in(whole), ElementsAre(1, 2, 0, 3, 3, 3, 3, 3, 3, 3, 3, 3, 0, 2, 0));
  EXPECT_THAT(starts_in(whole, {0, 15}), ElementsAre(0, 3, 13));
  EXPECT_THAT(starts_in(whole, {9, 13}), ElementsAre(3));
  EXPECT_THAT(starts_in(Corpus({folder + "00000[023].*"}, 256), {0, 11}), ElementsAre(0, 3, 4, 9));
}

TEST(TokenFiles, AnIndexThatIsMissingDamagedOrAnothersIsNamed) {
  const TempFolder folder;
  folder.write("0.bin", read_file(fixture("shards-v1/text/000000.bin")));
  const std::string own = read_file(fixture("shards-v1/text/000000.docs"));
  const auto refusal = [&] {
    return rejection_of([&] { starts_in(Corpus({folder.path()}, 256), {0, 4}); });
  };
  EXPECT_THAT(refusal(), AllOf(HasSubstr(folder / "0.docs"), HasSubstr("--packing stream")));
  for (const std::string& damaged :
       {own.substr(0, 20), own.substr(0, 16) + little_endian({4, 3}, 4),
        read_file(fixture("shards-v1/text/000003.docs"))}) {
    const std::string path = folder.write("0.docs", damaged);
    EXPECT_THAT(refusal(), HasSubstr(path));
  }
}

TEST(TokenFiles, D5WhatLiesBesideShardsIsPassedOver) {
  const TempFolder folder;
  folder.write("part/0.bin", llm_c_file({1, 2}, 2));
  for (const char* name :
       {"README.md", "dataset_info.json", "part/meta.pkl", "Thumbs.db", "desktop.ini"})
    folder.write(name, "no");
  const Corpus corpus({folder.path()}, 256);
  EXPECT_THAT(ids_in(corpus), ElementsAre(1, 2));
  EXPECT_EQ(corpus.passed_over().size(), 5);
}

TEST(TokenFiles, AMaskDropsTheTargetOfItsOwnInput) {
  const TempFolder folder;
  const auto open = [&](const std::string& mask) {
    return std::make_shared<const Corpus>(
        std::vector{folder.write("a", llm_c_file({0, 1}, 2)),
                    folder.write("b", llmq_file({2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, mask))},
        13);
  };
  const auto corpus = open("\xf2\x02");
  std::array<Token, 12> inputs{};
  std::array<Token, 12> targets{};
  Sequences({corpus, {0, 13}, 12}).read(0, {inputs, targets});
  constexpr Token kNo = kIgnoredTarget;
  EXPECT_THAT(inputs, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
  EXPECT_THAT(targets, ElementsAre(1, 2, kNo, 4, kNo, kNo, 7, 8, 9, 10, kNo, 12));
  EXPECT_FALSE(Sequences({corpus, {4, 7}, 2}).has_a_target());
  EXPECT_TRUE(Sequences({corpus, {5, 8}, 2}).has_a_target());
  EXPECT_TRUE(Sequences({corpus, {4, 13}, 2}).thinned_to(2).has_a_target());
  EXPECT_FALSE(Sequences({corpus, {4, 13}, 2}).thinned_to(1).has_a_target());
  EXPECT_NE(corpus->fingerprint(), open("\xf3\x02")->fingerprint());
}

TEST(TokenFiles, S12ReadsTheLastWindowPastFourBillionTokens) {
  constexpr Index kCount = (Index{1} << 32) + 5;
  const TempFolder folder;
  std::ofstream file(folder / "train.bin", std::ios::binary);
  file.seekp(kCount + 1) << little_endian({999},
                                          2);  // In the middle, where start-up does not look.
  file.seekp(2 * (kCount - 5)) << little_endian({1, 2, 3, 4, 5}, 2) << std::flush;
  const auto corpus = std::make_shared<const Corpus>(std::vector{folder / "train.bin"}, 6);
  const Sequences windows({corpus, {0, corpus->size()}, 4});
  std::array<Token, 4> inputs{};
  std::array<Token, 4> targets{};
  windows.read(windows.count() - 1, {inputs, targets});
  EXPECT_THAT(inputs, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(targets, ElementsAre(2, 3, 4, 5));
  EXPECT_THAT(rejection_of([&] { windows.read(kCount / 8, {inputs, targets}); }),
              HasSubstr("id 999 at position 2147483651"));
}

TEST(TokenFiles, NamesTheFileAndTheFault) {
  const std::string good = llm_c_file({1, 2}, 2);
  const std::map<std::string, std::string> cases{
      {good.substr(0, 100), "cut short in its header"},
      {good.substr(0, 1026), "cannot hold the 2 tokens"},
      {good + "ab", "2 bytes follow"},
      {little_endian({20240520, 3}, 4), "version 3"},
      {llmq_file(Ids(9, 1), "\x01"), "and their mask"},
      {llm_c_file({1, 100}, 4), "id 100 at position 1"},
      {numpy_file("<i8", "1,", little_endian({-100}, 8)), "id -100"},
      {numpy_file("<i8", "1,", little_endian({1LL << 32}, 8)), "id 4294967296"},
      {numpy_file("<i8", "9223372036854775807,", ""), "cut short"},
      {numpy_file("<u2", "1, 2, 1", "abcd"), "shape (1, 2, 1)"},
      {numpy_file("<u2", "4294967296, 4294967296", ""), "cut short"},
      {numpy_file("<i2", "1,", "\xff\xff"), "id -1 "},
      {numpy_file("<f4", "1,", "abcd"), "'<f4'"},
      {numpy_file(">u2", "1,", "ab"), "little-endian"},
      {numpy_file("|O", "1,", "ab"), "pickled"},
      {little_endian({100}, 2), "read as uint16"},
      {"\x1f\x8b\x08\x00"s, "gzip"},
      {"PAR1\x15\x04PAR1", "Parquet"},
      {"\x80\x04\x95\x01K.", "pickle"},
      {"\x80\x02}q.", "pickle"},
      {"PK\x03\x04", "zip"},
      {"\x28\xb5\x2f\xfd", "Zstandard"},
      {read_file(fixture("parity/start/model.safetensors")), "is a safetensors file"}};
  for (const auto& [bytes, cause] : cases) {
    const TempFolder folder;
    const std::string path = folder.write("data.bin", bytes);
    EXPECT_THAT(rejection_of([&] { Corpus({path}, 100); }),
                AllOf(HasSubstr(path), HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace lockstep::test
