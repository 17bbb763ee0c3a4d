#include "core/cuda/shared_library.hpp"

#include "core/error.hpp"

namespace lockstep::cuda {

SharedLibrary::SharedLibrary(const std::string& soname, const std::string& folder,
                             const char* symbol)
    : soname_(soname) {
  if (symbol != nullptr && dlsym(RTLD_DEFAULT, symbol) != nullptr) return;
  const std::string path = folder + "/" + soname;
  for (const std::string& name : {soname, path}) {
    handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  throw Error(fmt::format("cannot load {} ({}); put its folder on LD_LIBRARY_PATH", soname,
                          dlerror()));  // NOLINT(concurrency-mt-unsafe): glibc's is per thread
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw Error(fmt::format("{} is too old: it has no {}", soname_, name));
  return address;
}

}  // namespace lockstep::cuda
