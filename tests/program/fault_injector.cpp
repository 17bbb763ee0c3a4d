// For LD_PRELOAD: makes one call of a rank's go wrong. The environment says
//   FAULT_RANK   on which rank;
//   FAULT_AT     part of the path that is written, synced or renamed; or MPI_Finalize;
//   FAULT_COUNT  at which such call, from 1;
//   FAULT        kill, stop, full (from then on), or the seconds that the call is to take; or
//   truncate, which
//                makes that thread round toward zero from then on.

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cfenv>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

const char* setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "0";
}

/// Whether the call is to fail.
bool strikes(const char* subject) {
  static std::atomic<long> calls = 0;
  const auto is = [](const char* name, const char* value) {
    return std::strcmp(setting(name), value) == 0;
  };
  if (!is("FAULT_RANK", setting("OMPI_COMM_WORLD_RANK"))) return false;
  if (std::strstr(subject, setting("FAULT_AT")) == nullptr) return false;
  const long overdue = ++calls - std::strtol(setting("FAULT_COUNT"), nullptr, 10);
  if (overdue >= 0 && is("FAULT", "full")) {
    errno = ENOSPC;
    return true;
  }
  if (overdue != 0) return false;
  if (is("FAULT", "kill")) static_cast<void>(std::raise(SIGKILL));
  if (is("FAULT", "stop")) static_cast<void>(std::raise(SIGSTOP));
  if (is("FAULT", "truncate")) std::fesetround(FE_TOWARDZERO);
  usleep(static_cast<useconds_t>(1e6 * std::strtod(setting("FAULT"), nullptr)));
  return false;
}

bool strikes(int descriptor) {
  std::array<char, 64> link{};
  std::array<char, 4096> path{};
  static_cast<void>(std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", descriptor));
  return readlink(link.data(), path.data(), path.size() - 1) > 0 && strikes(path.data());
}

template <class Function>
Function* real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
extern "C" {

ssize_t write(int descriptor, const void* data, size_t bytes) {
  return strikes(descriptor) ? -1 : real(write, "write")(descriptor, data, bytes);
}

int fsync(int descriptor) { return strikes(descriptor) ? -1 : real(fsync, "fsync")(descriptor); }

int rename(const char* from, const char* to) noexcept {
  return strikes(from) ? -1 : real<int(const char*, const char*)>(rename, "rename")(from, to);
}

int MPI_Finalize() { return strikes("MPI_Finalize") ? -1 : real(MPI_Finalize, "MPI_Finalize")(); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
