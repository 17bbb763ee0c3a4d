#include "kernels/cuda/cuda_backend.hpp"

namespace lockstep::cuda {
namespace {

[[noreturn]] void lack_cuda() { throw DeviceError(survey_gpus().obstacle); }

}  // namespace

GpuSurvey survey_gpus() { return {{}, "this build has no CUDA back end"}; }

Backend make_backend(int /*ordinal*/, const KernelOptions& /*options*/, const Notify& /*notify*/) {
  lack_cuda();
}
GpuStream native_stream(Stream& /*stream*/) { lack_cuda(); }
void adopt_stream(Stream& /*stream*/, GpuStream /*native*/) { lack_cuda(); }

}  // namespace lockstep::cuda
