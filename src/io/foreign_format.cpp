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

constexpr std::array kSignatures{
    Signature{"\x1f\x8b\x08", "compressed with gzip; unpack it first"},
    Signature{"\x28\xb5\x2f\xfd", "compressed with Zstandard; unpack it first"},
    Signature{"\xfd\x37zXZ\0"sv, "compressed with xz; unpack it first"},
    Signature{"1AY&SY", "compressed with bzip2; unpack it first", 4},
    Signature{"PK\x03\x04",
              "a zip archive, such as an .npz or a PyTorch pickle; unpack or convert it first"},
    Signature{"ustar\0"sv, "a tar archive; unpack it first", 257},
    Signature{"ustar  \0"sv, "a tar archive; unpack it first", 257},
    Signature{"ARROW1\0"sv, "an Arrow table; export its text as JSON Lines"},
    Signature{"\xff\xff\xff\xff",
              "an Arrow stream, or starts with the id -1; export its text as JSON Lines"},
    Signature{"\x89HDF\r\n", "an HDF5 file; save its tokens with numpy.save"},
    Signature{"MMIDIDX\0"sv, "Megatron's index; give the .bin beside it alone"},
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
  for (const auto& [signature, verdict, offset] : kSignatures) {
    require(bytes.size() < offset || !bytes.substr(offset).starts_with(signature), "{} is {}",
            path.string(), verdict);
  }
  require(!is_pickle(bytes, path), "{} is {}", path.string(), kPickle);
  const bool is_parquet =
      bytes.starts_with("PAR1") && (bytes.ends_with("PAR1") || bytes.substr(4, 1) == "\x15");
  require(!is_parquet, "{} is a Parquet table; export its text as JSON Lines", path.string());
  require(!bytes.starts_with("GGUF") || bytes.substr(4, 4).find('\0') == std::string_view::npos,
          "{} is a GGUF model; take the model's safetensors", path.string());
}

void refuse_wide_text(std::string_view bytes, const std::filesystem::path& path) {
  require(!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff") &&
              !bytes.starts_with("\0\0\xfe\xff"sv),
          "{} is UTF-16 or UTF-32 text; save it as UTF-8", path.string());
}

}  // namespace lockstep
