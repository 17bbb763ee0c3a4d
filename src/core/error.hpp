#pragma once

#include <fmt/format.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

/// Who else is throwing the same error. After a local one, the other ranks may still be waiting.
enum class Reach : bool { this_rank, all_ranks };

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, Reach reach = Reach::this_rank)
      : std::runtime_error(message), reach_(reach) {}

  Reach reach() const { return reach_; }

 private:
  Reach reach_;
};

/// The caller's options, files or calls are at fault.
class InputError : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

/// Throws InputError unless `holds`. The message is formatted only then.
template <class... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) reject(message, std::forward<Args>(args)...);
}

/// Runs `work`, and puts the option's name before the message of any InputError.
template <class Work>
auto for_option(std::string_view option, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", option, error.what()), error.reach());
  }
}

/// Receives what the user should know but need not act on. The library itself never prints.
using Notify = std::function<void(const std::string&)>;

}  // namespace lockstep
