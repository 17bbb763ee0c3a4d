#pragma once

#include <string>
#include <vector>

#include "core/error.hpp"
#include "kernels/backend.hpp"
#include "lockstep/context.hpp"

// With nccl_communicator.hpp, all that the rest of the program sees of CUDA. A build without it
// links no_cuda.cpp instead.

namespace lockstep::cuda {

struct GpuSurvey {
  /// By names that are unique in the whole job.
  std::vector<std::string> gpus;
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

}  // namespace lockstep::cuda
