#include "cli/counts.hpp"

#include <cctype>
#include <charconv>
#include <regex>
#include <string_view>

#include "core/error.hpp"

namespace lockstep {

Index parse_count(const std::string& option, const std::string& text) {
  constexpr std::size_t kLongest = 64;
  static const std::regex form(
      R"((?:\+|(-))?(\d+(?:_\d+)*)(?:\.(\d+))?(?:[eE]\+?(\d{1,3})|([kKMBT]))?)");
  const auto require_whole = [&](bool holds) {
    require(holds, "{} takes a whole number, such as 5000, 5k or 5e3, not '{}'", option, text);
  };
  std::smatch parts;
  require_whole(text.size() <= kLongest && std::regex_match(text, parts, form));

  // In decimal digits, since 1.1k is not whole in binary.
  std::string digits = parts.str(1) + parts.str(2) + parts.str(3);
  std::erase(digits, '_');
  // "10.000" is ten to some and ten thousand to others.
  require_whole(!parts[3].matched || parts[4].matched || parts[5].matched);
  Index zeros = parts[4].matched ? std::stoi(parts.str(4)) : 0;
  if (parts[5].matched)
    zeros = 3 * (1 + static_cast<Index>(std::string_view("KMBT").find(
                         static_cast<char>(std::toupper(*parts[5].first)))));
  for (zeros -= parts.length(3); zeros < 0; ++zeros) {
    require_whole(digits.back() == '0');
    digits.pop_back();
  }
  digits.append(zeros, '0');

  Index value = 0;
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  require(result.ec == std::errc(), "{} {} is out of range", option, text);
  return value;
}

}  // namespace lockstep
