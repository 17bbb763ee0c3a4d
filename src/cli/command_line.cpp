#include "cli/command_line.hpp"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "cli/counts.hpp"
#include "cli/option_file.hpp"
#include "core/error.hpp"

namespace lockstep {
namespace {

/// Stricter than CLI11, which reads 010 as 8 and lets large numbers saturate.
template <class Number>
Number parse_number(const std::string& option, const std::string& text) {
  const char* begin = text.data() + (text.starts_with('+') ? 1 : 0);
  const char* end = text.data() + text.size();
  Number value{};
  const auto [stop, error] = std::from_chars(begin, end, value);
  require(error != std::errc::result_out_of_range, "{} {} is out of range", option, text);
  require(error == std::errc() && stop == end, "{} takes {}, not '{}'", option,
          std::is_integral_v<Number> ? "a whole number" : "a number", text);
  return value;
}

std::string with_home(const std::string& path) {
  const char* home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe): nothing sets any
  if (path != "~" && !path.starts_with("~/")) return path;
  require(home != nullptr, "{} is in the home folder, and HOME is not set", path);
  return home + path.substr(1);
}

std::string_view option_of(std::string_view argument) {
  return argument.substr(0, argument.find('='));
}

/// The file that the last --config names, if any.
std::optional<std::string> config_path(std::span<const std::string> arguments) {
  std::optional<std::string> path;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].starts_with("--config="))
      path = arguments[i].substr(arguments[i].find('=') + 1);
    if (arguments[i] == "--config" && i + 1 < arguments.size()) path = arguments[i + 1];
  }
  return path;
}

}  // namespace

double parse_real(const std::string& option, const std::string& text) {
  return parse_number<double>(option, text);
}

CommandLine::CommandLine(const std::string& command, const std::string& description)
    : app_(std::make_unique<CLI::App>(description, "lockstep " + command)),
      table_(command.substr(0, command.find(' '))) {
  app_->add_option("--config", "Take options from a TOML file; the command line overrides it")
      ->type_name("FILE")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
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

void CommandLine::add_count(const std::string& name, Index& value, const std::string& help) {
  add_value(name, "N", fmt::format("{}", value), help,
            [&value, name](const std::string& text) { value = parse_count(name, text); });
}

void CommandLine::add_count(const std::string& name, std::optional<Index>& value,
                            const std::string& help) {
  add_value(name, "N", "", help,
            [&value, name](const std::string& text) { value = parse_count(name, text); });
}

void CommandLine::add(const std::string& name, std::string& value, const std::string& help) {
  add_value(name, "TEXT", value, help, [this, &value, name](const std::string& text) {
    // As when a shell variable that should have stood between the two is empty.
    require(!text.starts_with("--") || app_->get_option_no_throw(text) == nullptr,
            "{} needs a value, and {} is an option", name, text);
    value = text;
  });
}

void CommandLine::add(const std::string& name, std::vector<std::string>& paths,
                      const std::string& help) {
  app_->add_option(name, paths, help)->transform(with_home)->type_name("PATH")->group(section_);
}

void CommandLine::add_path(const std::string& name, std::string& path, const std::string& help) {
  add(name, path, help);
  app_->get_option(name)->transform(with_home)->type_name("PATH");
}

void CommandLine::add(const std::string& name, std::vector<double>& numbers,
                      const std::string& help) {
  const auto set = [&numbers, name](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) numbers.push_back(parse_number<double>(name, text));
  };
  app_->add_option_function<std::vector<std::string>>(name, set, help)
      ->delimiter(',')
      ->type_name("X")
      ->group(section_);
}

void CommandLine::add(const std::string& name, std::vector<Index>& numbers,
                      const std::string& help) {
  const auto set = [&numbers, name](const std::vector<std::string>& texts) {
    numbers.clear();
    for (const std::string& text : texts) numbers.push_back(parse_number<Index>(name, text));
  };
  app_->add_option_function<std::vector<std::string>>(name, set, help)
      ->delimiter(',')
      ->type_name("N,N")
      ->default_str(fmt::format("{}", fmt::join(numbers, ",")))
      ->group(section_);
}

void CommandLine::add_words(const std::string& name, std::vector<std::string>& words,
                            const std::vector<std::string>& allowed, const std::string& help) {
  CLI::Option* option = app_->add_option(name, words, help)
                            ->delimiter(',')
                            ->type_name(allowed.empty() ? "NAMES" : "")
                            ->default_str(fmt::format("{}", fmt::join(words, ",")))
                            ->group(section_);
  if (!allowed.empty()) option->check(CLI::IsMember(allowed));
}

void CommandLine::add_repeated(const std::string& name, std::vector<std::string>& values,
                               const std::string& help) {
  app_->add_option(name, values, help)->allow_extra_args(false)->type_name("TEXT")->group(section_);
}

void CommandLine::pass_on_others(std::vector<std::string>& others) {
  app_->allow_extras();
  others_ = &others;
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

std::vector<std::string> CommandLine::arguments_from(const std::string& path,
                                                     std::span<const std::string> given) const {
  std::vector<std::string> arguments;
  for (const auto& [key, values, is_list] : read_option_file(path, table_)) {
    std::string name = "--" + key;
    std::ranges::replace(name, '_', '-');
    const CLI::Option* option = app_->get_option_no_throw(name);
    if (option == nullptr && others_ != nullptr) {
      if (std::ranges::find(given, name, option_of) != given.end()) continue;
      for (const std::string& value : values)
        arguments.push_back(fmt::format("{}={}", name, value));
      continue;
    }
    require(option != nullptr && name != "--config", "{} sets '{}', which is not an option of `{}`",
            path, key, app_->get_name());
    require(!is_list || option->get_expected_max() > 1, "{}: {} takes one value, not a list", path,
            key);
    if (std::ranges::find(given, name, option_of) != given.end()) continue;
    for (const std::string& value : values) {
      require(!value.empty(), "{}: {} is empty", path, key);
      arguments.push_back(fmt::format("{}={}", name, value));
    }
  }
  return arguments;
}

std::optional<std::string> CommandLine::parse(std::span<const std::string> arguments) {
  std::vector<std::string> all;
  if (const auto path = config_path(arguments)) {
    all = for_option("--config", [&] { return arguments_from(with_home(*path), arguments); });
  }
  all.insert(all.end(), arguments.begin(), arguments.end());
  std::ranges::reverse(all);  // As CLI11 wants them.
  try {
    app_->parse(all);
    if (others_ != nullptr) *others_ = app_->remaining();
    return std::nullopt;
  } catch (const CLI::CallForHelp&) {
    return app_->help();
  } catch (const CLI::ExtrasError&) {
    // CLI11's own message has them in reverse.
    reject("these arguments were not expected: {}; see `{} --help`",
           fmt::join(app_->remaining(), " "), app_->get_name());
  } catch (const CLI::ParseError& error) {
    reject("{}; see `{} --help`", error.what(), app_->get_name());
  }
}

GivenOptions CommandLine::given() const {
  GivenOptions given;
  for (const CLI::Option* option : app_->get_options()) {
    if (option->count() > 0 && option->get_name() != "--config")
      given[option->get_name()] = option->results();
  }
  return given;
}

}  // namespace lockstep
