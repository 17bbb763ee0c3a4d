#pragma once

/// Marks a plain function that GPU kernels call too. A constexpr one needs no mark.
#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_DEVICE
#endif
