#include "core/error.hpp"

#include <algorithm>
#include <array>
#include <typeinfo>

namespace lockstep {
namespace {

template <class... Kinds>
struct KindList {
  static int find(const std::exception& error) {
    const std::array matches{(typeid(error) == typeid(Kinds))...};
    return static_cast<int>(std::ranges::find(matches, true) - matches.begin());
  }

  static void throw_if_listed(int kind, const std::string& message, Reach reach) {
    ((kind-- == 0 ? throw Kinds(message, reach) : void()), ...);
  }
};

using InputErrors =
    KindList<InputError, OptionError, TensorError, MismatchError, DeviceError, StateError,
             MemoryError, UsageError, StepOverflowError, CheckpointError>;

}  // namespace

int kind_of(const std::exception& error) { return InputErrors::find(error); }

void throw_kind(int kind, const std::string& message, Reach reach) {
  InputErrors::throw_if_listed(kind, message, reach);
  throw Error(message, reach);
}

std::string OptionError::option() const {
  const std::string message = what();
  const std::size_t begin = message.find('`') + 1;
  return message.substr(begin, message.find('`', begin) - begin);
}

}  // namespace lockstep
