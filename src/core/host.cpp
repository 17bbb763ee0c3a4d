#include "core/host.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <sstream>
#include <system_error>
#include <thread>
#include <vector>

#include "core/error.hpp"
#include "core/file_descriptor.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

using AffinityMask = std::array<cpu_set_t, CoreSet().size() / CPU_SETSIZE>;

/// The rest of the first line of `file` that starts with `prefix`, or nothing.
std::string text_after(const fs::path& file, const std::string& prefix) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return {};
}

std::optional<Index> number_after(const fs::path& file, const std::string& prefix = "") {
  Index number = 0;
  if (std::istringstream(text_after(file, prefix)) >> number) return number;
  return std::nullopt;
}

/// This process's version-2 control group and its ancestors, any of which may set a limit.
std::vector<fs::path> control_groups() {
  std::vector<fs::path> groups{"/sys/fs/cgroup"};
  for (const fs::path& part : fs::path(text_after("/proc/self/cgroup", "0::/"))) {
    groups.push_back(groups.back() / part);
  }
  return groups;
}

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0)
      throw Error("cannot make a pipe: " + describe_errno(errno));
    outlet = FileDescriptor(ends[0]);
    inlet = FileDescriptor(ends[1]);
  }

  FileDescriptor outlet;
  FileDescriptor inlet;
};

}  // namespace

CoreSet bound_cores() {
  AffinityMask mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) {
    throw Error("cannot read the affinity mask: " + describe_errno(errno));
  }
  CoreSet cores;
  for (std::size_t core = 0; core < cores.size(); ++core) {
    cores[core] = CPU_ISSET_S(core, sizeof mask, mask.data());
  }
  return cores;
}

CoreSet permitted_cores() {
  CoreSet cores = bound_cores();
  // A scratch thread asks for every core, and the kernel trims that to what is permitted.
  std::thread([&cores] {
    AffinityMask all{};
    for (std::size_t core = 0; core < cores.size(); ++core) CPU_SET_S(core, sizeof all, all.data());
    if (sched_setaffinity(0, sizeof all, all.data()) == 0) cores = bound_cores();
  }).join();
  return cores;
}

std::optional<int> core_quota() {
  std::optional<int> cores;
  for (const fs::path& group : control_groups()) {
    Index quota = 0;
    Index period = 0;
    if (std::ifstream(group / "cpu.max") >> quota >> period && period > 0) {
      const auto limit = static_cast<int>(ceil_div(quota, period));
      cores = std::min(cores.value_or(limit), limit);
    }
  }
  return cores;
}

Index available_memory() {
  const auto kibibytes = number_after("/proc/meminfo", "MemAvailable:");
  Index bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& group : control_groups()) {
    if (const auto limit = number_after(group / "memory.max")) {
      // The page cache counts toward the limit too, but gives way.
      const Index used = number_after(group / "memory.stat", "anon ").value_or(0) +
                         number_after(group / "memory.stat", "shmem ").value_or(0);
      bytes = std::min(bytes, *limit - used);
    }
  }
  return bytes;
}

Index address_space_left() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    return std::numeric_limits<Index>::max();
  }
  const Index mapped = number_after("/proc/self/status", "VmSize:").value_or(0) * 1024;
  return static_cast<Index>(limit.rlim_cur) - mapped;
}

Index peak_resident_bytes() {
  rusage usage{};
  if (getrusage(RUSAGE_SELF, &usage) != 0) {
    throw Error("cannot read memory use: " + describe_errno(errno));
  }
  return usage.ru_maxrss * 1024;
}

bool is_readable(const void* address) {
  // The kernel reports a fault where this process would crash. Asking CUDA would start it up.
  static const Pipe pipe;
  char byte = 0;
  return write(pipe.inlet.get(), address, 1) == 1 && read(pipe.outlet.get(), &byte, 1) == 1;
}

std::string processor_name() {
  const std::string name = text_after("/proc/cpuinfo", "model name\t: ");
  return name.empty() ? "CPU" : name;
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string abbreviated(double count) {
  double rest = count;
  for (const char* unit : {"", "k", "M", "B", "T"}) {
    if (std::abs(rest) < 999.5) return fmt::format("{:.3g}{}", rest, unit);
    rest /= 1000;
  }
  return fmt::format("{:.3g}", count);
}

std::string describe_errno(int code) { return std::generic_category().message(code); }

}  // namespace lockstep
