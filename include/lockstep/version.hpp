#pragma once

// The release that these headers belong to. The build reads its version from here.

// NOLINTBEGIN(modernize-macro-to-enum): they are for #if
#define LOCKSTEP_VERSION_MAJOR 0
#define LOCKSTEP_VERSION_MINOR 2
#define LOCKSTEP_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

/// For `#if LOCKSTEP_VERSION >= LOCKSTEP_MAKE_VERSION(0, 1, 0)`.
#define LOCKSTEP_MAKE_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define LOCKSTEP_VERSION \
  LOCKSTEP_MAKE_VERSION(LOCKSTEP_VERSION_MAJOR, LOCKSTEP_VERSION_MINOR, LOCKSTEP_VERSION_PATCH)

#define LOCKSTEP_DETAIL_QUOTE(major, minor, patch) #major "." #minor "." #patch
#define LOCKSTEP_DETAIL_DOTTED(major, minor, patch) LOCKSTEP_DETAIL_QUOTE(major, minor, patch)
/// Such as "0.1.0".
#define LOCKSTEP_VERSION_STRING \
  LOCKSTEP_DETAIL_DOTTED(LOCKSTEP_VERSION_MAJOR, LOCKSTEP_VERSION_MINOR, LOCKSTEP_VERSION_PATCH)
