#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/index.hpp"

namespace CLI {
class App;
}

namespace lockstep {

/// The spellings of an option's values.
template <class T, std::size_t kCount>
using Choices = std::array<std::pair<std::string_view, T>, kCount>;

template <class T, std::size_t kCount>
std::string spelling_of(T value, const Choices<T, kCount>& choices) {
  for (const auto& [spelling, choice] : choices) {
    if (choice == value) return std::string(spelling);
  }
  return {};
}

/// Throws InputError that names the option.
double parse_real(const std::string& option, const std::string& text);

/// Options as they were typed, by name.
using GivenOptions = std::map<std::string, std::vector<std::string>>;

/// One command's options, which may also come from `--config FILE.toml`. Each is bound to a
/// variable, whose value at that time is its default. Only this class sees CLI11's headers.
class CommandLine {
 public:
  CommandLine(const std::string& command, const std::string& description);
  CommandLine(const CommandLine&) = delete;
  CommandLine& operator=(const CommandLine&) = delete;
  ~CommandLine();

  /// Heads the options that follow in the help text.
  void section(std::string title) { section_ = std::move(title); }

  void add(const std::string& name, Index& value, const std::string& help);
  void add(const std::string& name, double& value, const std::string& help);
  void add(const std::string& name, std::optional<Index>& value, const std::string& help);
  void add(const std::string& name, std::optional<double>& value, const std::string& help);
  /// Of steps or tokens, which may also be written as 1e5, 10_000 or 2M.
  void add_count(const std::string& name, Index& value, const std::string& help);
  void add_count(const std::string& name, std::optional<Index>& value, const std::string& help);
  void add(const std::string& name, std::string& value, const std::string& help);
  /// In these two, ~/ is the home folder, also where no shell has expanded it.
  void add_path(const std::string& name, std::string& path, const std::string& help);
  void add(const std::string& name, std::vector<std::string>& paths, const std::string& help);
  /// Separated by spaces or commas.
  void add(const std::string& name, std::vector<double>& numbers, const std::string& help);
  /// Separated by commas. What is given replaces the default.
  void add(const std::string& name, std::vector<Index>& numbers, const std::string& help);
  /// The same. With no `allowed` ones, any are.
  void add_words(const std::string& name, std::vector<std::string>& words,
                 const std::vector<std::string>& allowed, const std::string& help);
  /// One value each time that it is given.
  void add_repeated(const std::string& name, std::vector<std::string>& values,
                    const std::string& help);
  void add_flag(const std::string& name, bool& value, const std::string& help);

  template <class T, std::size_t kCount>
  void add(const std::string& name, T& value, const Choices<T, kCount>& choices,
           const std::string& help) {
    std::vector<std::string> spellings;
    spellings.reserve(kCount);
    for (const auto& choice : choices) spellings.emplace_back(choice.first);
    add_choice(name, spellings, spelling_of(value, choices), help,
               [&value, choices](Index index) { value = choices[index].second; });
  }

  void make_required(const std::string& name);
  /// Takes the arguments that are not for this command, in place of refusing them.
  void pass_on_others(std::vector<std::string>& others);

  /// Sets the variables, or returns the help text if that was asked for. Throws InputError.
  std::optional<std::string> parse(std::span<const std::string> arguments);
  /// After that: those of the command line and of --config.
  GivenOptions given() const;

 private:
  using Setter = std::function<void(const std::string&)>;

  void add_value(const std::string& name, const std::string& type, const std::string& fallback,
                 const std::string& help, const Setter& set);
  void add_choice(const std::string& name, const std::vector<std::string>& spellings,
                  const std::string& fallback, const std::string& help,
                  const std::function<void(Index)>& choose);

  /// What the file says of the options that are not `given`.
  std::vector<std::string> arguments_from(const std::string& path,
                                          std::span<const std::string> given) const;

  std::unique_ptr<CLI::App> app_;
  std::vector<std::string>* others_ = nullptr;
  std::string table_;
  std::string section_ = "Options";
};

}  // namespace lockstep
