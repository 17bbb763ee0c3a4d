#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "core/param_access.hpp"
#include "core/tensor_view.hpp"

// A thread works on a pack of neighbouring elements, widened to fp32. Whole, aligned packs move in
// 16-byte accesses, and any others element by element, with the same arithmetic and the same bits.

namespace lockstep::cuda {

inline constexpr int kAccessBytes = 16;

/// The elements of one access to T.
template <class T>
inline constexpr int kPackOf = kAccessBytes / static_cast<int>(sizeof(T));
/// Fills whole accesses in every dtype.
inline constexpr int kWidePack = kPackOf<BFloat16>;

template <int kSize>
using Pack = std::array<float, kSize>;

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(BFloat16 value) {
  return __bfloat162float(__nv_bfloat16_raw{static_cast<std::uint16_t>(value)});
}
__device__ inline float widen(Float16 value) {
  return __half2float(__half_raw{static_cast<std::uint16_t>(value)});
}

__device__ inline void narrow(float value, float& to) { to = value; }
__device__ inline void narrow(float value, BFloat16& to) {
  to = BFloat16{__nv_bfloat16_raw(__float2bfloat16_rn(value)).x};
}
__device__ inline void narrow(float value, Float16& to) {
  to = Float16{__half_raw(__float2half_rn(value)).x};
}

__host__ __device__ inline bool is_aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % kAccessBytes == 0;
}
/// In every row. One that is not given is.
__device__ inline bool is_aligned(TensorView view) {
  return is_aligned(view.data) &&
         (view.rows <= 1 || view.stride() * size_of(view.dtype) % kAccessBytes == 0);
}
template <class... Arrays>
__device__ bool are_aligned(Arrays... arrays) {
  return (is_aligned(arrays) && ...);
}

/// As one instruction. nvcc splits a plain store of a uint4 where it loses track of the address.
__device__ inline void store_whole(uint4 raw, void* to) {
#ifdef __CUDA_ARCH__
  if (!__isShared(to)) return __stwb(static_cast<uint4*>(to), raw);
#endif
  *static_cast<uint4*>(to) = raw;
}

/// Moves a pack between registers and memory.
template <int kPackSize, bool kWhole>
struct Lanes {
  static constexpr int kSize = kPackSize;
  int count = kSize;

  __device__ bool has(int i) const { return kWhole || i < count; }

  /// With zeros past the end.
  template <class T>
  __device__ Pack<kSize> get(const T* from) const {
    Pack<kSize> pack;
    if constexpr (kWhole) {
#pragma unroll
      for (int first = 0; first < kSize; first += kPackOf<T>) {
        const uint4 raw = *reinterpret_cast<const uint4*>(from + first);
        std::array<T, kPackOf<T>> stored;
        memcpy(stored.data(), &raw, kAccessBytes);
#pragma unroll
        for (int i = 0; i < kPackOf<T>; ++i) pack[first + i] = widen(stored[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) pack[i] = has(i) ? widen(from[i]) : 0;
    }
    return pack;
  }

  template <class T>
  __device__ void put(const Pack<kSize>& pack, T* to) const {
    if constexpr (kWhole) {
#pragma unroll
      for (int first = 0; first < kSize; first += kPackOf<T>) {
        std::array<T, kPackOf<T>> stored;
#pragma unroll
        for (int i = 0; i < kPackOf<T>; ++i) narrow(pack[first + i], stored[i]);
        uint4 raw;
        memcpy(&raw, stored.data(), kAccessBytes);
        store_whole(raw, to + first);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (has(i)) narrow(pack[i], to[i]);
      }
    }
  }

  // For wide packs, with the dtype chosen as the kernel runs. That keeps a thread's loads from
  // overlapping, so kernels that loop over memory take their type as a template argument instead.

  __device__ Pack<kSize> get(TensorView from, Index at) const {
    switch (from.dtype) {
      case DType::fp32: return get(from.as<float>() + at);
      case DType::bf16: return get(from.as<BFloat16>() + at);
      case DType::fp16: return get(from.as<Float16>() + at);
      case DType::fp64:
      case DType::int32: break;
    }
    return {};
  }

  __device__ void put(const Pack<kSize>& pack, TensorView to, Index at) const {
    switch (to.dtype) {
      case DType::fp32: return put(pack, to.as<float>() + at);
      case DType::bf16: return put(pack, to.as<BFloat16>() + at);
      case DType::fp16: return put(pack, to.as<Float16>() + at);
      case DType::fp64:
      case DType::int32: break;
    }
  }

  __device__ void deposit(Pack<kSize> pack, GradientSlot slot, Index at) const {
    if (slot.accumulate) add_to(pack, get(slot.view, at));
    put(pack, slot.view, at);
  }

  __device__ static void add_to(Pack<kSize>& sum, const Pack<kSize>& term) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum[i] += term[i];
  }
};

/// Calls body(lanes) for the pack that starts at element `first` of `length`, if there is one.
template <int kSize, class Body>
__device__ void on_pack(Index first, Index length, bool aligned, const Body& body) {
  if (aligned && first + kSize <= length) return body(Lanes<kSize, true>{});
  if (first < length)
    body(Lanes<kSize, false>{static_cast<int>(length - first < kSize ? length - first : kSize)});
}

/// Deals the packs of `length` elements out to a team, and calls body(first, lanes) for each of
/// this member's.
template <int kSize, class Body>
__device__ void for_each_pack(Index member, Index members, Index length, bool aligned,
                              const Body& body) {
  const Index whole = aligned ? length / kSize * kSize : 0;
  Index first = member * kSize;
  for (; first < whole; first += members * kSize) body(first, Lanes<kSize, true>{});
#pragma unroll 1
  for (; first < length; first += members * kSize) {
    body(first,
         Lanes<kSize, false>{static_cast<int>(length - first < kSize ? length - first : kSize)});
  }
}

/// The same, as use(first, lanes, load(first, lanes)), but with kDepth loads in flight at a time.
template <int kSize, int kDepth, class Load, class Use>
__device__ void stream_packs(int member, int members, int length, bool aligned, const Load& load,
                             const Use& use) {
  constexpr Lanes<kSize, true> kWhole;
  const int stride = members * kSize;
  const int bulk = aligned ? length - length % (kDepth * stride) : 0;
#pragma unroll 1
  for (int first = member * kSize; first < bulk; first += kDepth * stride) {
    std::array<Pack<kSize>, kDepth> packs;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) packs[i] = load(first + i * stride, kWhole);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) use(first + i * stride, kWhole, packs[i]);
  }
  for_each_pack<kSize>(member, members, length - bulk, aligned, [&](Index rest, auto lanes) {
    const int first = bulk + static_cast<int>(rest);
    use(first, lanes, load(first, lanes));
  });
}

/// For a grid with a thread for each wide pack of each of some rows: this thread's.
struct PackInGrid {
  Index row;
  Index col;

  static constexpr Index count(Index rows, Index cols) { return rows * ceil_div(cols, kWidePack); }

  __device__ PackInGrid(Index thread, Index cols)
      : row(thread / ceil_div(cols, kWidePack)),
        col(thread % ceil_div(cols, kWidePack) * kWidePack) {}
};

}  // namespace lockstep::cuda
