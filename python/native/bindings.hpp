#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <string_view>

// The parts of lockstep._core, whose types are in _core.pyi.

namespace lockstep::python {

namespace nb = nanobind;

/// For every call that may wait.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release unlocked;
  return work();
}

inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_from(const std::string& text) { return nb::bytes(text.data(), text.size()); }

void bind_world(nb::module_& module);
void bind_report(nb::module_& module);
void bind_optimizer(nb::module_& module);

}  // namespace lockstep::python
