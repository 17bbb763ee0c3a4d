#include "io/foreign_format.hpp"

#include <array>

#include "core/error.hpp"
#include "io/input_file.hpp"

namespace lockstep {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view bytes;
  std::string_view verdict;
  std::size_t offset = 0;
};

constexpr std::string_view kPickle =
    "a Python pickle; save tokens with numpy.save, and weights as safetensors";

constexpr std::array kRecordSignatures{
    Signature{"\x1f\x8b\x08", "compressed with gzip"},
    Signature{"\x28\xb5\x2f\xfd", "compressed with Zstandard"},
    Signature{"\xfd\x37zXZ\0"sv, "compressed with xz"},
    Signature{"1AY&SY", "compressed with bzip2", 4},
    Signature{"ustar\0"sv, "a tar archive", 257},
    Signature{"ustar  \0"sv, "a tar archive", 257},
    Signature{"PAR1\x15", "a Parquet table"},
    Signature{"ARROW1\0"sv, "an Arrow table"},
    Signature{"\xff\xff\xff\xff", "an Arrow stream, or starts with the id -1"}};

constexpr std::array kSignatures{
    Signature{"PK\x03\x04",
              "a zip archive, such as an .npz or a PyTorch pickle; unpack or convert it first"},
    Signature{"\x89HDF\r\n", "an HDF5 file; save its tokens with numpy.save"},
    Signature{"MMIDIDX\0"sv, "Megatron's index, and has no .bin beside it"},
    Signature{"%PDF-", "a PDF document; extract its text first"},
    Signature{"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", kPickle},  // From an old torch.save.
    Signature{"version https://git-lfs", "a Git LFS pointer; fetch the file with `git lfs pull`"}};

bool is_pickle(std::string_view bytes, const std::filesystem::path& path) {
  // Its two opening bytes are also a common token, so the first and last opcodes must fit too.
  if (bytes.size() > 3 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5 &&
      bytes.back() == '.' && "\x95}](cXBCT"sv.find(bytes[2]) != std::string_view::npos) {
    return true;
  }
  // The first two protocols have no signature.
  return !bytes.empty() && (extension_of(path) == ".pkl" || extension_of(path) == ".pickle");
}

}  // namespace

void refuse_foreign_format(std::string_view bytes, const std::filesystem::path& path) {
  const auto has = [&](const Signature& signature) {
    return bytes.size() >= signature.offset &&
           bytes.substr(signature.offset).starts_with(signature.bytes);
  };
  for (const Signature& each : kRecordSignatures)
    require<NeedsTokenizing>(!has(each), "{} is {}", path.string(), each.verdict);
  for (const Signature& each : kSignatures)
    require(!has(each), "{} is {}", path.string(), each.verdict);
  require(!is_pickle(bytes, path), "{} is {}", path.string(), kPickle);
  require(!bytes.starts_with("GGUF") || bytes.substr(4, 4).find('\0') == std::string_view::npos,
          "{} is a GGUF model; take the model's safetensors", path.string());
}

void refuse_wide_text(std::string_view bytes, const std::filesystem::path& path) {
  require(!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff") &&
              !bytes.starts_with("\0\0\xfe\xff"sv),
          "{} is UTF-16 or UTF-32 text; save it as UTF-8", path.string());
}

}  // namespace lockstep
