#pragma once

#include <memory>
#include <string>

#include "comm/communicator.hpp"
#include "comm/mpi/mpi_group.hpp"
#include "core/error.hpp"
#include "kernels/backend.hpp"
#include "lockstep/context.hpp"
#include "runtime/gpu_placement.hpp"

// All that the rest of the program sees of CUDA. A build without it links no_cuda.cpp instead.

namespace lockstep::cuda {

struct GpuSurvey {
  VisibleGpus gpus;
  /// Why there are none.
  std::string obstacle;
};

/// The GPUs that this process can use. Needs no driver.
GpuSurvey survey_gpus();

/// Makes the GPU at that position in the survey the calling thread's. `notify` hears of shapes that
/// a fast path turns down.
Backend make_backend(int ordinal, const KernelOptions& options, const Notify& notify);

// For the streams of its device.
GpuStream native_stream(Stream& stream);
/// From now on `stream` puts its work on the caller's `native` one, behind the work so far.
void adopt_stream(Stream& stream, GpuStream native);

/// Collectives on the memory and streams of a device from make_backend(). Collective. NCCL has no
/// time-outs, so a thread watches it: after an error, or a collective that outlasts the world's
/// time-out, every wait for the device throws.
///
/// With `share_gpus`, ranks pose to NCCL as separate hosts, which is slow and is for tests alone.
std::unique_ptr<Communicator> make_nccl_communicator(const MpiWorld& world, Device& device,
                                                     bool share_gpus, const Notify& notify);

}  // namespace lockstep::cuda
