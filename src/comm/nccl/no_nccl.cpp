#include "comm/nccl/nccl_communicator.hpp"

namespace lockstep::cuda {

std::unique_ptr<Communicator> make_nccl_communicator(const HostGroup& /*world*/, Device& /*device*/,
                                                     bool /*share_gpus*/,
                                                     const Notify& /*notify*/) {
  throw InputError("several ranks on GPUs need NCCL, and this build did not find it",
                   Reach::all_ranks);
}

}  // namespace lockstep::cuda
