#include "io/corpus.hpp"

#include <fmt/ranges.h>
#include <glob.h>

#include <algorithm>
#include <iterator>
#include <memory>
#include <set>

#include "core/error.hpp"
#include "core/hasher.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> matches_of(const std::string& pattern) {
  std::error_code unreadable;  // Opening the file will name the cause.
  if (fs::exists(pattern, unreadable) || pattern.find_first_of("*?[") == std::string::npos) {
    return {pattern};
  }
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> release(&found, globfree);
  const int status =
      glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);  // NOLINT(concurrency-mt-unsafe)
  require(status == 0, "no file matches {}", pattern);
  std::vector<fs::path> matches(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::ranges::sort(matches);  // By bytes, so that the locale cannot reorder the data.
  return matches;
}

std::vector<fs::path> files_under(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};

  std::vector<fs::path> files;
  try {
    std::set<fs::path> visited{fs::canonical(path)};  // Links can lead in a circle.
    for (fs::recursive_directory_iterator entry(path,
                                                fs::directory_options::follow_directory_symlink);
         entry != fs::end(entry); ++entry) {
      const bool hidden = entry->path().filename().string().starts_with('.');
      if (!entry->is_directory()) {
        if (!hidden) files.push_back(entry->path());
      } else if (hidden || !visited.insert(fs::canonical(entry->path())).second) {
        entry.disable_recursion_pending();
      }
    }
  } catch (const fs::filesystem_error& failure) {
    reject("cannot read all of {}: {}", path.string(), failure.code().message());
  }
  std::ranges::sort(files);
  return files;
}

/// Training on the bytes of an archive or a token file would run well, and learn nothing of use.
void require_text(const MappedFile& file) {
  constexpr std::size_t kSniffed = 1 << 16;
  const std::string_view start = file.bytes().substr(0, kSniffed);
  const std::string name = file.path().string();
  require(!start.starts_with("\xff\xfe") && !start.starts_with("\xfe\xff"),
          "{} is UTF-16 text; save it as UTF-8", name);
  require(!start.starts_with("\x1f\x8b"), "{} is compressed with gzip; unpack it first", name);
  require(start.find('\0') == std::string_view::npos && file.path().extension() != ".bin",
          "{} looks like binary data or tokens, and only text can be read", name);
}

void require_within(const MappedFile& file, Index vocabulary) {
  if (vocabulary >= 256) return;
  const std::string_view bytes = file.bytes();
  const auto outside = [=](unsigned char byte) { return byte >= vocabulary; };
  const std::string_view::const_iterator found = std::ranges::find_if(bytes, outside);
  if (found == bytes.end()) return;
  reject("{}: byte {} at offset {} is outside the model's vocabulary of {}", file.path().string(),
         static_cast<unsigned char>(*found), found - bytes.begin(), vocabulary);
}

}  // namespace

Corpus::Corpus(const std::vector<std::string>& paths, Index vocabulary)
    : name_(fmt::format("{}", fmt::join(paths, " "))) {
  std::vector<fs::path> files;
  for (const std::string& pattern : paths) {
    const std::size_t before = files.size();
    for (const fs::path& match : matches_of(pattern))
      std::ranges::move(files_under(match), std::back_inserter(files));
    require(files.size() > before, "{} holds no files", pattern);
  }
  for (const fs::path& path : files) {
    const MappedFile& file = files_.emplace_back(path);
    require_text(file);
    require_within(file, vocabulary);
    ends_.push_back(size() + file.size());
  }
}

std::string Corpus::fingerprint() const {
  constexpr Index kSamples = 256;
  constexpr Index kSampleLength = 1024;
  Hasher hasher;
  std::vector<std::int32_t> tokens;
  for (Index sample = 0; sample < kSamples; ++sample) {
    const Range part = piece_of({0, size()}, ceil_div(size(), kSamples), sample);
    tokens.resize(std::min(part.size(), kSampleLength));
    read(part.begin, tokens);
    hasher.add(tokens.data(), bytes_of<std::int32_t>(std::ssize(tokens)));
  }
  return fmt::format("{} tokens with the hash {:.8}", size(), hasher.finish());
}

void Corpus::read(Index first, std::span<std::int32_t> tokens) const {
  while (!tokens.empty()) {
    const Index file = std::ranges::upper_bound(ends_, first) - ends_.begin();
    const std::string_view bytes = files_.at(file).bytes();
    const std::string_view part = bytes.substr(bytes.size() - (ends_[file] - first), tokens.size());
    std::ranges::transform(part, tokens.begin(), [](unsigned char byte) { return byte; });
    tokens = tokens.subspan(part.size());
    first += std::ssize(part);
  }
}

}  // namespace lockstep
