#pragma once

#include <fmt/format.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "lockstep/error.hpp"

namespace lockstep {

// A message names an option of the library in `backticks`, the one at fault first.

template <class Kind = InputError, class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::format(message, std::forward<Args>(args)...));
}

/// Throws unless `holds`. The message is formatted only then.
template <class Kind = InputError, class... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) reject<Kind>(message, std::forward<Args>(args)...);
}

/// An error's type as a number, in which form it travels between ranks.
int kind_of(const std::exception& error);
[[noreturn]] void throw_kind(int kind, const std::string& message, Reach reach);

/// Runs `work`, and puts the option's name before the message of any InputError.
template <class Work>
auto for_option(std::string_view option, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", option, error.what()), error.reach());
  }
}

/// Receives what the user should know but need not act on.
using Notify = std::function<void(const std::string&)>;

}  // namespace lockstep
