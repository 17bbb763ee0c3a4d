#include "cli/command_line.hpp"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <iterator>
#include <sstream>

#include "core/error.hpp"

namespace lockstep {
namespace {

/// Stricter than CLI11, which reads 010 as 8 and lets large numbers saturate.
template <class Number>
Number parse_number(const std::string& option, const std::string& text) {
  std::string digits = text.starts_with('+') ? text.substr(1) : text;
  std::erase(digits, '_');  // TOML's 1_000.
  Number value{};
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  require(error != std::errc::result_out_of_range, "{} {} is out of range", option, text);
  require(error == std::errc() && stop == end, "{} takes {}, not '{}'", option,
          std::is_integral_v<Number> ? "a whole number" : "a number", text);
  return value;
}

/// TOML whose keys may have _ for -, and stand at the top or in a table named for the command.
class OptionFile final : public CLI::ConfigTOML {
 public:
  explicit OptionFile(std::string table) : table_(std::move(table)) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
    std::string text(std::istreambuf_iterator<char>(input), {});
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    require(text.find('\0') == std::string::npos, "--config: the file is not UTF-8 text");
    std::istringstream lines(text);
    std::vector<CLI::ConfigItem> entries = CLI::ConfigTOML::from_config(lines);

    // CLI11 marks where a table opens and closes with these names.
    std::erase_if(entries, [](const auto& item) { return item.name == "++" || item.name == "--"; });
    for (CLI::ConfigItem& item : entries) {
      if (item.parents == std::vector{table_}) item.parents.clear();
      std::ranges::replace(item.name, '_', '-');
    }
    return entries;
  }

 private:
  std::string table_;
};

}  // namespace

CommandLine::CommandLine(const std::string& command, const std::string& description)
    : app_(std::make_unique<CLI::App>(description, "lockstep " + command)) {
  app_->set_config("--config", "", "Take options from a TOML file; the command line overrides it");
  app_->config_formatter(std::make_shared<OptionFile>(command.substr(0, command.find(' '))));
  app_->allow_config_extras(CLI::config_extras_mode::error);
  app_->get_formatter()->column_width(34);
}

CommandLine::~CommandLine() = default;

void CommandLine::add_value(const std::string& name, const std::string& type,
                            const std::string& fallback, const std::string& help,
                            const Setter& set) {
  // The last of several wins, so that a script can override what it has said before.
  app_->add_option_function<std::string>(name, set, help)
      ->type_name(type)
      ->default_str(fallback)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
      ->group(section_);
}

void CommandLine::add(const std::string& name, Index& value, const std::string& help) {
  add_value(name, "N", fmt::format("{}", value), help,
            [&value, name](const std::string& text) { value = parse_number<Index>(name, text); });
}

void CommandLine::add(const std::string& name, double& value, const std::string& help) {
  add_value(name, "X", fmt::format("{:g}", value), help,
            [&value, name](const std::string& text) { value = parse_number<double>(name, text); });
}

void CommandLine::add(const std::string& name, std::optional<Index>& value,
                      const std::string& help) {
  add_value(name, "N", "", help,
            [&value, name](const std::string& text) { value = parse_number<Index>(name, text); });
}

void CommandLine::add(const std::string& name, std::optional<double>& value,
                      const std::string& help) {
  add_value(name, "X", "", help,
            [&value, name](const std::string& text) { value = parse_number<double>(name, text); });
}

void CommandLine::add(const std::string& name, std::string& value, const std::string& help) {
  add_value(name, "TEXT", value, help, [&value](const std::string& text) { value = text; });
}

void CommandLine::add(const std::string& name, std::vector<std::string>& paths,
                      const std::string& help) {
  app_->add_option(name, paths, help)->type_name("PATH")->group(section_);
}

void CommandLine::add_flag(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help)->group(section_);
}

void CommandLine::add_choice(const std::string& name, const std::vector<std::string>& spellings,
                             const std::string& fallback, const std::string& help,
                             const std::function<void(Index)>& choose) {
  const std::string listed = fmt::format("{}", fmt::join(spellings, "|"));
  add_value(name, listed, fallback, help, [=](const std::string& text) {
    const auto found = std::ranges::find(spellings, text);
    require(found != spellings.end(), "{} takes {}, not '{}'", name, listed, text);
    choose(found - spellings.begin());
  });
}

void CommandLine::make_required(const std::string& name) { app_->get_option(name)->required(); }

std::optional<std::string> CommandLine::parse(std::span<const std::string> arguments) {
  try {
    app_->parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
    return std::nullopt;
  } catch (const CLI::CallForHelp&) {
    return app_->help();
  } catch (const CLI::ConfigError& error) {
    const std::string_view cause = error.what();  // It ends with the key.
    reject("--config: {} sets '{}', which is not an option of `{}`",
           app_->get_config_ptr()->as<std::string>(), cause.substr(cause.find("parse ") + 6),
           app_->get_name());
  } catch (const CLI::FileError& error) {
    reject("--config: {}", error.what());
  } catch (const CLI::ParseError& error) {
    reject("{}; see `{} --help`", error.what(), app_->get_name());
  }
}

}  // namespace lockstep
