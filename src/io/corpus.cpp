#include "io/corpus.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/file_list.hpp"
#include "io/json.hpp"

namespace lockstep {

// NOLINTBEGIN(misc-use-internal-linkage): the library finds them by their argument's namespace
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ShardInfo, content, tokenizer_hash, tokenizer_name, id,
                                   continues, documents, last_start)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenLayout, kind, offset, count, width, is_signed, is_masked,
                                   vocabulary, bounds, shard)
// NOLINTEND(misc-use-internal-linkage)

Corpus::Corpus(const std::vector<std::string>& paths, Index vocabulary, RawFormat raw,
               std::string_view survey, const std::filesystem::path& out)
    : name_(fmt::format("{}", fmt::join(paths, " "))), vocabulary_(vocabulary) {
  if (follow(survey)) return;
  FileList listed = files_named_by(paths, out);
  passed_over_ = std::move(listed.passed_over);
  for (const std::filesystem::path& path : listed.files) {
    TokenFile file(path, raw);
    if (file.size() == 0) continue;
    if (!files_.empty() && is_text() != (file.layout().kind == TokenLayout::Kind::text)) {
      reject("{} holds {}, and {} {}; name files of one kind only", files_.front().path().string(),
             is_text() ? "text" : "tokens", path.string(), is_text() ? "tokens" : "text");
    }
    append(std::move(file));
  }
  check_ends();
}

void Corpus::append(TokenFile file) {
  Index start = size();
  const std::uint32_t continued = file.layout().shard.continues;
  if (continued != 0 && !files_.empty() && files_.back().layout().shard.id == continued) {
    const ShardInfo& last = files_.back().layout().shard;
    start = last.documents > 0 ? size() - files_.back().size() + last.last_start
                               : first_document_starts_.back();
  }
  first_document_starts_.push_back(start);
  ends_.push_back(size() + file.size());
  files_.push_back(std::move(file));
}

// MessagePack, since a path need not be UTF-8.

std::string Corpus::survey() const {
  // Each rank may as well open so few, and then all of their fingerprints are compared.
  constexpr std::size_t kFewFiles = 8;
  if (files_.size() <= kFewFiles) return {};
  Json files = Json::array();
  for (const TokenFile& file : files_) {
    const auto [layout, hash] = file.summary();
    files.push_back(Json::array({file.path().string(), hash, layout}));
  }
  std::string bytes;
  Json::to_msgpack(
      Json{{"name", name_}, {"fingerprint", fingerprint()}, {"files", std::move(files)}}, bytes);
  return bytes;
}

bool Corpus::follow(std::string_view survey) {
  if (survey.empty()) return false;
  const Json found = Json::from_msgpack(survey);
  if (found["name"] != name_) return false;
  fingerprint_ = found["fingerprint"];
  for (const Json& file : found["files"]) {
    append({file[0].get<std::string>(), TokenFile::Summary{file[2].get<TokenLayout>(), file[1]}});
  }
  // So that a rank which cannot see the data says so at once.
  prefetch({0, 1});
  return true;
}

void Corpus::prefetch(Range tokens) const {
  for_each_part(tokens, [](const TokenFile& file, Range part, Index /*done*/) {
    file.prefetch(part);
    return true;
  });
}

void Corpus::check_ends() const {
  constexpr Index kLargestCheckedWhole = Index{1} << 24;
  constexpr Index kTokensInAll = Index{1} << 20;
  constexpr Index kAtOnce = 4096;
  std::array<std::int32_t, kAtOnce> tokens{};
  for (const TokenFile& file : files_) {
    const Index each_end = size() <= kLargestCheckedWhole
                               ? file.size()
                               : ceil_div(kTokensInAll / 2, std::ssize(files_));
    const Range head{0, std::min(each_end, file.size())};
    for (const Range end : {head, Range{std::max(head.end, file.size() - each_end), file.size()}}) {
      for (Index first = end.begin; first < end.end; first += kAtOnce)
        file.read(first, std::span(tokens).first(std::min(kAtOnce, end.end - first)), vocabulary_);
    }
  }
}

template <class Visit>
bool Corpus::for_each_part(Range tokens, const Visit& visit) const {
  for (Index first = tokens.begin; first < tokens.end;) {
    const Index index = std::ranges::upper_bound(ends_, first) - ends_.begin();
    const TokenFile& file = files_.at(index);
    const Index start = ends_[index] - file.size();
    const Index end = std::min(tokens.end, ends_[index]);
    if (!visit(file, Range{first - start, end - start}, first - tokens.begin)) return false;
    first = end;
  }
  return true;
}

std::string Corpus::fingerprint() const {
  if (!fingerprint_.empty()) return fingerprint_;
  constexpr Index kSamples = 256;
  constexpr Index kSampleLength = 1024;
  Hasher hasher;
  std::vector<std::int32_t> tokens;
  for (Index sample = 0; sample < kSamples; ++sample) {
    const Range part = piece_of({0, size()}, ceil_div(size(), kSamples), sample);
    tokens.resize(std::min(part.size(), kSampleLength));
    read(part.begin, tokens);
    hasher.add(tokens.data(), bytes_of<std::int32_t>(std::ssize(tokens)));
    mask(part.begin, tokens, -1);
    if (std::ranges::count(tokens, -1) > 0)
      hasher.add(tokens.data(), bytes_of<std::int32_t>(std::ssize(tokens)));
  }
  return fmt::format("{} tokens with the hash {:.8}", size(), hasher.finish());
}

std::pair<const TokenFile*, Index> Corpus::locate(Index token) const {
  const Index index = std::ranges::upper_bound(ends_, token) - ends_.begin();
  return {&files_.at(index), token - ends_[index] + files_[index].size()};
}

void Corpus::read(Index first, std::span<std::int32_t> tokens) const {
  for_each_part({first, first + std::ssize(tokens)},
                [&](const TokenFile& file, Range part, Index done) {
                  file.read(part.begin, tokens.subspan(done, part.size()), vocabulary_);
                  return true;
                });
}

void Corpus::mask(Index first, std::span<std::int32_t> targets, std::int32_t ignored) const {
  for_each_part({first, first + std::ssize(targets)},
                [&](const TokenFile& file, Range part, Index done) {
                  for (Index i = 0; file.layout().is_masked && i < part.size(); ++i) {
                    if (!file.keeps_target_of(part.begin + i)) targets[done + i] = ignored;
                  }
                  return true;
                });
}

bool Corpus::keeps_any_target_of(Range inputs) const {
  return !for_each_part(inputs, [](const TokenFile& file, Range part, Index /*done*/) {
    return !file.keeps_any_target_of(part);
  });
}

void Corpus::find_document_starts(Range tokens, std::vector<Index>& starts) const {
  starts.clear();
  const auto add = [&](Index start) {
    if (start <= tokens.begin) starts.clear();
    if (starts.empty() || start > starts.back()) starts.push_back(start);
  };
  for_each_part(tokens, [&](const TokenFile& file, Range part, Index done) {
    const Index file_start = tokens.begin + done - part.begin;
    add(first_document_starts_[&file - files_.data()]);
    file.for_each_document_start(part,
                                 [&add, file_start](Index start) { add(file_start + start); });
    return true;
  });
}

}  // namespace lockstep
