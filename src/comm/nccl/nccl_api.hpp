#pragma once

#include <nccl.h>

#include <string>

#include "core/cuda/shared_library.hpp"
#include "core/error.hpp"

namespace lockstep::cuda {

struct NcclApi {
  SharedLibrary library{"libnccl.so." + std::to_string(NCCL_MAJOR), LOCKSTEP_NCCL_LIBRARY_DIR,
                        "ncclGetUniqueId"};
  LOCKSTEP_IMPORT(ncclAllGather);
  LOCKSTEP_IMPORT(ncclAllReduce);
  LOCKSTEP_IMPORT(ncclBroadcast);
  LOCKSTEP_IMPORT(ncclCommAbort);
  LOCKSTEP_IMPORT(ncclCommCount);
  LOCKSTEP_IMPORT(ncclCommDestroy);
  LOCKSTEP_IMPORT(ncclCommFinalize);
  LOCKSTEP_IMPORT(ncclCommGetAsyncError);
  LOCKSTEP_IMPORT(ncclCommInitRankConfig);
  LOCKSTEP_IMPORT(ncclGetErrorString);
  LOCKSTEP_IMPORT(ncclGetLastError);
  LOCKSTEP_IMPORT(ncclGetUniqueId);
  LOCKSTEP_IMPORT(ncclGetVersion);
  LOCKSTEP_IMPORT(ncclGroupEnd);
  LOCKSTEP_IMPORT(ncclGroupStart);
  LOCKSTEP_IMPORT(ncclRecv);
  LOCKSTEP_IMPORT(ncclReduceScatter);
  LOCKSTEP_IMPORT(ncclSend);
};

inline const NcclApi& nccl() {
  static const NcclApi loaded;
  return loaded;
}

/// As NCCL_VERSION() writes it.
inline int nccl_version() {
  int version = 0;
  if (nccl().ncclGetVersion(&version) != ncclSuccess) throw Error("NCCL does not tell its version");
  return version;
}

/// On a non-blocking communicator, a call that is still under way has not failed.
inline bool is_failure(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}

}  // namespace lockstep::cuda
