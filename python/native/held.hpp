#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>
#include <utility>

#include "lockstep/error.hpp"

namespace lockstep::python {

enum class Ending : bool { local, collective };

/// Owns a T for Python, whose collector runs when it pleases: on one rank and not on another, or in
/// a forked worker that lacks T's threads. Where ending T could then hang, only close() ends it.
template <class T>
class Held {
 public:
  explicit Held(std::unique_ptr<T> object, Ending ending = Ending::local)
      : object_(std::move(object)), ending_(ending) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  ~Held() {
    if (ending_ == Ending::collective || process_ != getpid()) {
      [[maybe_unused]] const T* const abandoned = object_.release();
    }
    const nanobind::gil_scoped_release unlocked;
    close();
  }

  T& operator*() const {
    if (!object_) throw UsageError("it has been closed");
    return *object_;
  }
  T* operator->() const { return &**this; }

  void close() { object_.reset(); }

 private:
  std::unique_ptr<T> object_;
  Ending ending_;
  pid_t process_ = getpid();
};

}  // namespace lockstep::python
