#include "cuda/gpu_platform.hpp"

namespace lockstep::cuda {

GpuSurvey survey_gpus() { return {{}, "this build has no CUDA back end"}; }

Backend make_backend(const GpuOptions& /*options*/, const Notify& /*notify*/) {
  reject("{}", survey_gpus().obstacle);
}

}  // namespace lockstep::cuda
