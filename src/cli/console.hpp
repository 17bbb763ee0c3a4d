#pragma once

#include <string>
#include <string_view>

#include "core/error.hpp"
#include "core/index.hpp"

namespace lockstep {

/// The program's voice. Only rank 0 has one.
class Console {
 public:
  explicit Console(bool speaks);

  /// From now on stdout is for result() alone, and other text goes to stderr.
  void reserve_stdout();

  void result(std::string_view text) const;
  void line(std::string_view text) const;
  /// On stderr.
  void notice(std::string_view text) const;
  /// A line for launch/run, if that has started the job, and for nobody else.
  void tell_launcher(std::string_view event, std::string_view detail = {}) const;
  Notify notifier() const {
    return [this](const std::string& text) { notice(text); };
  }

  /// The width of the terminal that lines reach, or 0 if they go to a log.
  int columns() const { return columns_; }
  /// Shows a line on the terminal that the next output replaces.
  void status(std::string_view text) const;

 private:
  bool speaks_;
  bool stdout_reserved_ = false;
  int columns_;
};

/// "1,234,567"
std::string with_commas(Index number);

}  // namespace lockstep
