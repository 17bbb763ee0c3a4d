#pragma once

#include <bitset>
#include <optional>
#include <string>

#include "core/index.hpp"

// What the operating system grants this process.

namespace lockstep {

using CoreSet = std::bitset<4096>;

/// The cores that the calling thread may run on now.
CoreSet bound_cores();
/// The cores that it could run on if nothing had bound it.
CoreSet permitted_cores();
/// The cores' worth of time that a container allows, where it sets a limit.
std::optional<int> core_quota();

/// Bytes that can be allocated without swapping or meeting a container's limit.
Index available_memory();
/// Bytes that this process may still map under `ulimit -v`.
Index address_space_left();
Index peak_resident_bytes();
/// Whether the host can read a byte there, which it cannot in a GPU's memory.
bool is_readable(const void* address);

std::string processor_name();

/// "1.5 GiB"
std::string format_bytes(double bytes);
inline std::string format_bytes(Index bytes) { return format_bytes(static_cast<double>(bytes)); }

/// "1.5M"
std::string abbreviated(double count);

/// The text of an `errno` value.
std::string describe_errno(int code);

}  // namespace lockstep
