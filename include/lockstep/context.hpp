#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "lockstep/tensor.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's name

namespace lockstep {

/// A cudaStream_t.
using GpuStream = CUstream_st*;

/// Where work runs: the CPU, where a call's work is done when it returns, or a stream of one GPU,
/// where it is only queued. It needs no MPI. Copies are the same context, which one thread at a
/// time may use.
class Context {
 public:
  /// With 0, a thread for each core that the process may use.
  static Context cpu(Index threads = 0);
  /// On a stream of its own, which does not wait for CUDA's default stream: to work in that, call
  /// use_stream(nullptr). Makes that GPU the calling thread's current one.
  static Context cuda(int gpu);

  /// Its number, or nothing for the CPU.
  std::optional<int> gpu() const;
  /// How many a call uses on the CPU.
  Index threads() const;
  GpuStream stream() const;
  /// Moves all later work to the caller's stream, behind the work so far. The stream must last for
  /// as long as it is in use, and outlive the optimizers that use it.
  void use_stream(GpuStream stream) const;
  /// Waits for all work.
  void synchronize() const;

  /// Memory of its own, for weights and state.
  Tensor zeros(Shape shape, DType dtype = DType::fp32) const;
  /// Recycled memory with undefined contents, for batches and activations.
  Tensor empty(Shape shape, DType dtype = DType::fp32) const;

  // Each converts between the host's fp32 and the tensor's type, and waits for the copy.

  /// Into recycled memory.
  Tensor upload(std::span<const float> values, Shape shape, DType dtype = DType::fp32) const;
  void write(const Tensor& to, std::span<const float> values) const;
  std::vector<float> download(const Tensor& from) const;

  bool operator==(const Context&) const = default;

 private:
  friend struct detail::Access;
  explicit Context(std::shared_ptr<detail::ContextState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::ContextState> state_;
};

}  // namespace lockstep
