#include "lockstep/world.hpp"

#include <nanobind/stl/function.h>

#include <bit>
#include <cstdint>
#include <memory>
#include <optional>

#include "bindings.hpp"
#include "held.hpp"

namespace lockstep::python {

void bind_world(nb::module_& module) {
  using namespace nb::literals;
  using Self = Held<World>;

  nb::enum_<DeviceChoice>(module, "DeviceChoice")
      .value("cpu", DeviceChoice::cpu)
      .value("cuda", DeviceChoice::cuda)
      .value("auto", DeviceChoice::automatic);
  nb::enum_<TransportChoice>(module, "TransportChoice")
      .value("auto", TransportChoice::automatic)
      .value("messages", TransportChoice::messages);

  nb::class_<Rendezvous>(module, "Rendezvous")
      .def(nb::init<int, int, std::string, std::string, decltype(Rendezvous::all_gather)>(),
           "rank"_a, "size"_a, "address"_a, "listen_address"_a, "all_gather"_a);

  const auto start = [](Self* self, std::optional<MPI_Fint> comm, const Rendezvous* rendezvous,
                        DeviceChoice device, std::optional<int> gpu, Index threads,
                        TransportChoice transport, double timeout, bool share_gpu) {
    const WorldOptions options{.device = device,
                               .threads = threads,
                               .context = gpu ? std::optional(Context::cuda(*gpu)) : std::nullopt,
                               .transport = transport,
                               .timeout = timeout,
                               .share_gpu = share_gpu};
    std::construct_at(
        self, rendezvous != nullptr
                  ? std::make_unique<World>(*rendezvous, options)
                  : std::make_unique<World>(comm ? MPI_Comm_f2c(*comm) : MPI_COMM_WORLD, options));
  };
  const auto use_stream = [](const Self& self, std::uintptr_t stream) {
    self->context().use_stream(std::bit_cast<GpuStream>(stream));
  };
  const auto broadcast = [](const Self& self, const nb::bytes& data) {
    std::string own(view_of(data));
    return bytes_from(without_gil([&] { return self->broadcast(std::move(own)); }));
  };
  const auto all_gather = [](const Self& self, const nb::bytes& data) {
    const std::string own(view_of(data));
    nb::list all;
    for (const std::string& each : without_gil([&] { return self->all_gather(own); }))
      all.append(bytes_from(each));
    return all;
  };
  const auto sum = [](const Self& self,
                      const nb::ndarray<double, nb::c_contig, nb::device::cpu>& values) {
    without_gil([&] { self->sum({values.data(), values.size()}); });
  };
  nb::class_<Self>(module, "World")
      .def("__init__", start, "comm"_a.none(), "rendezvous"_a.none(), "device"_a, "gpu"_a.none(),
           "threads"_a, "transport"_a, "timeout"_a, "share_gpu"_a, WithoutGil())
      .def_prop_ro("rank", [](const Self& self) { return self->rank(); })
      .def_prop_ro("size", [](const Self& self) { return self->size(); })
      .def_prop_ro("host_ranks", [](const Self& self) { return self->host_ranks(); })
      .def_prop_ro("gpu", [](const Self& self) { return self->context().gpu(); })
      .def_prop_ro("threads", [](const Self& self) { return self->context().threads(); })
      .def("use_stream", use_stream)
      .def("broadcast", broadcast)
      .def("all_gather", all_gather)
      .def("sum", sum, "values"_a.noconvert())
      .def("barrier", [](const Self& self) { self->barrier(); }, WithoutGil());

  module.def("library_version", [] {
    std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
    int length = 0;
    if (MPI_Get_library_version(text.data(), &length) != MPI_SUCCESS)
      throw Error("MPI does not tell its version");
    return std::string(text.c_str());  // NOLINT(readability-redundant-string-cstr): cuts it short
  });
  module.def("abort_job", [] {
    int started = 0;
    int ended = 0;
    int size = 1;
    if (MPI_Initialized(&started) != MPI_SUCCESS || started == 0) return;
    if (MPI_Finalized(&ended) != MPI_SUCCESS || ended != 0) return;
    if (MPI_Comm_size(MPI_COMM_WORLD, &size) != MPI_SUCCESS || size > 1)
      MPI_Abort(MPI_COMM_WORLD, 1);
  });
}

}  // namespace lockstep::python
