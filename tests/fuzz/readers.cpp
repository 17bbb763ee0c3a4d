#include "fuzz/readers.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>
#include <string>

#include "checkpoint/manifest.hpp"
#include "core/error.hpp"
#include "core/file_descriptor.hpp"
#include "core/hasher.hpp"
#include "io/corpus.hpp"
#include "io/safetensors.hpp"
#include "io/vocabulary_hash.hpp"
#include "model/hf/adapter.hpp"
#include "model/hf/config_file.hpp"

namespace lockstep::test {
namespace {

void insist(bool holds, const std::string& claim) {
  if (!holds) throw std::logic_error(claim);
}

template <class Reader>
void with_file(std::string_view bytes, const Reader& reader) {
  const FileDescriptor file(memfd_create("input", MFD_CLOEXEC));
  insist(write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes),
         "cannot store the input");
  const std::string path = fmt::format("/proc/self/fd/{}", file.get());
  try {
    reader(path);
  } catch (const InputError& error) {
    insist(std::string_view(error.what()).find(path) != std::string_view::npos,
           fmt::format("no file is named in: {}", error.what()));
  }
}

void fuzz_safetensors(std::string_view bytes) {
  with_file(bytes, [](const std::string& path) {
    const SafetensorsReader reader(path);
    for (const auto& [name, entry] : reader.entries()) {
      if (!dtype_named(entry.dtype)) continue;
      insist(std::ssize(reader.read(name)) == element_count(entry.shape),
             "a tensor has the wrong length");
    }
  });
}

void fuzz_tokens(std::string_view bytes) {
  constexpr Index kVocabulary = 1 << 24;
  for (const RawFormat raw : {RawFormat::automatic, RawFormat::int64}) {
    with_file(bytes, [&](const std::string& path) {
      const Corpus corpus({path}, kVocabulary, raw);
      std::vector<std::int32_t> tokens(corpus.size());
      corpus.read(0, tokens);
      for (const std::int32_t token : tokens) {
        if (token < 0 || token >= kVocabulary)
          throw std::logic_error("an id is outside the vocabulary");
      }
      corpus.mask(0, tokens, -1);
      corpus.keeps_any_target_of({0, corpus.size()});
    });
  }
}

/// The input is the length of an index in a byte, that index, and its tokens.
void fuzz_documents(std::string_view bytes) {
  namespace fs = std::filesystem;
  if (bytes.empty()) return;
  const std::string_view index = bytes.substr(1, static_cast<unsigned char>(bytes.front()));
  const fs::path tokens = fs::temp_directory_path() / fmt::format("lockstep-fuzz-{}.bin", getpid());
  const fs::path beside =
      fs::path(tokens).replace_extension(index.starts_with('M') ? ".idx" : ".docs");
  std::ofstream(beside, std::ios::binary) << index;
  std::ofstream(tokens, std::ios::binary) << bytes.substr(1 + index.size());
  try {
    const Corpus corpus({tokens, tokens}, Index{1} << 31);
    std::vector<Index> starts;
    for (const Index first : {Index{0}, corpus.size() / 3}) {
      if (first == corpus.size()) continue;
      corpus.find_document_starts({first, corpus.size()}, starts);
      insist(starts.front() >= 0 && starts.front() <= first && starts.back() < corpus.size() &&
                 std::ranges::adjacent_find(starts, std::greater_equal()) == starts.end(),
             "documents are out of order");
    }
  } catch (const InputError& error) {
    insist(std::string_view(error.what()).find(tokens.stem().string()) != std::string_view::npos,
           fmt::format("no file is named in: {}", error.what()));
  }
  fs::remove(tokens);
  fs::remove(beside);
}

void fuzz_vocabulary(std::string_view bytes) {
  with_file({}, [&](const std::string& path) { vocabulary_hash(bytes, path); });
}

void fuzz_config(std::string_view bytes) {
  with_file(bytes, [](const std::string& path) {
    const ConfigFile file = read_config(path);
    bool is_same = false;
    with_file(file.text, [&](const std::string& exported) {
      is_same = read_config(exported).config == file.config;
    });
    insist(is_same, "the export describes another model");
  });
}

void fuzz_adapter(std::string_view bytes) {
  with_file({}, [&](const std::string& path) {
    const auto [lora, base] = parse_adapter_config(bytes, path);
    insist(lora.rank > 0 && lora.alpha > 0 && lora.dropout <= 1, "an adapter's numbers are wrong");
    describe_adapter(lora, {{"a.b", 0, false}}, base);
  });
}

void fuzz_manifest(std::string_view bytes) {
  // A right checksum lets the input past the first check.
  std::string text(bytes);
  const std::size_t at = text.find(": \"");
  if (at != std::string::npos && at + 3 + Hasher::kDigits <= text.size()) {
    text.replace(at + 3, Hasher::kDigits, Hasher::kDigits, '0');
    text.replace(at + 3, Hasher::kDigits, hash_of(text));
  }
  with_file({}, [&](const std::string& path) {
    checkpoint::text_of(checkpoint::parse_manifest(text, path));
  });
}

}  // namespace

const std::array<FuzzTarget, 7> kFuzzTargets{{{"safetensors", fuzz_safetensors},
                                              {"tokens", fuzz_tokens},
                                              {"documents", fuzz_documents},
                                              {"vocabulary", fuzz_vocabulary},
                                              {"config", fuzz_config},
                                              {"adapter", fuzz_adapter},
                                              {"manifest", fuzz_manifest}}};

}  // namespace lockstep::test
