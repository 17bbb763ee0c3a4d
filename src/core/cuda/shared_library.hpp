#pragma once

#include <dlfcn.h>

#include <string>

namespace lockstep::cuda {

/// One of NVIDIA's large libraries, loaded on first use and for good. A run on the CPU thus spends
/// no time or memory on them, and starts on a machine that lacks them.
class SharedLibrary {
 public:
  /// Takes the copy that the program has loaded already, if that defines `symbol`; or else looks
  /// for `soname` as the system does, and then in the `folder` where the build found it.
  SharedLibrary(const std::string& soname, const std::string& folder, const char* symbol = nullptr);

  void* handle() const { return handle_; }

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  std::string soname_;
  void* handle_ = RTLD_DEFAULT;
};

/// Declares a member with the name and type of a function of the struct's `library`.
#define LOCKSTEP_IMPORT(function) \
  decltype(::function)* const function = library.find<decltype(::function)>(#function)

}  // namespace lockstep::cuda
