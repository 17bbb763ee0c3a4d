#include "bindings.hpp"
#include "lockstep/error.hpp"
#include "lockstep/version.hpp"

namespace lockstep::python {
namespace {

template <class Kind>
nb::object bind_error(nb::module_& module, const char* name, nb::handle bases) {
  nb::object type = nb::exception<Kind>(module, name, bases);
  type.attr("__module__") = "lockstep";
  return type;
}

/// Bases first, since the last that matches is taken.
void bind_errors(nb::module_& module) {
  const nb::object error = bind_error<Error>(module, "Error", PyExc_RuntimeError);
  const nb::object input = bind_error<InputError>(
      module, "InputError", nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  bind_error<OptionError>(module, "OptionError", input);
  bind_error<TensorError>(module, "TensorError", input);
  bind_error<MismatchError>(module, "MismatchError", input);
  bind_error<DeviceError>(module, "DeviceError", input);
  bind_error<StateError>(module, "StateError", input);
  bind_error<CheckpointError>(module, "CheckpointError", input);
  bind_error<MemoryError>(module, "OutOfMemoryError", input);
  bind_error<UsageError>(module, "UsageError", input);
  bind_error<StepOverflowError>(module, "StepOverflowError", input);
}

}  // namespace
}  // namespace lockstep::python

NB_MODULE(_core, module) {
  using namespace lockstep::python;
  nb::set_leak_warnings(false);  // See Held.
  module.attr("version") = LOCKSTEP_VERSION_STRING;
  bind_errors(module);
  bind_world(module);
  bind_report(module);
  bind_optimizer(module);
}
