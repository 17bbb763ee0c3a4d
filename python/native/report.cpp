#include <nanobind/stl/pair.h>

#include "bindings.hpp"
#include "lockstep/step_report.hpp"

namespace lockstep::python {

void bind_report(nb::module_& module) {
  nb::enum_<SkipReason>(module, "SkipReason")
      .value("none", SkipReason::none)
      .value("no_examples", SkipReason::no_examples)
      .value("not_finite", SkipReason::not_finite)
      .value("too_large", SkipReason::too_large)
      .value("requested", SkipReason::requested)
      .value("ranks_disagree", SkipReason::ranks_disagree)
      .value("spike", SkipReason::spike)
      .def("__str__", describe);

  nb::class_<Spike>(module, "Spike")
      .def_ro("deviations", &Spike::deviations)
      .def_ro("rises", &Spike::rises);

  nb::class_<StepReport>(module, "StepReport")
      .def_prop_ro("grad_norm", &StepReport::grad_norm, WithoutGil())
      .def_prop_ro("clip_factor", &StepReport::clip_factor, WithoutGil())
      .def_prop_ro("loss_scale", &StepReport::loss_scale, WithoutGil())
      .def_prop_ro("count", &StepReport::count, WithoutGil())
      .def_prop_ro("skipped", &StepReport::skipped, WithoutGil())
      .def_prop_ro("skip_reason", &StepReport::skip_reason, WithoutGil())
      .def_prop_ro("bad_tensor", &StepReport::bad_tensor, WithoutGil())
      .def_prop_ro("last_bad_tensor", &StepReport::last_bad_tensor, WithoutGil())
      .def_prop_ro("noise_scale", &StepReport::noise_scale, WithoutGil())
      .def_prop_ro("spike", &StepReport::spike, WithoutGil())
      .def_prop_ro("stop_requested", &StepReport::stop_requested, WithoutGil());
}

}  // namespace lockstep::python
