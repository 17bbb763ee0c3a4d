#pragma once

#include <set>
#include <utility>

#include "core/error.hpp"
#include "core/upload_ring.hpp"
#include "kernels/backend.hpp"
#include "lockstep/context.hpp"
#include "model/layers/activation.hpp"
#include "runtime/access.hpp"

namespace lockstep {

using detail::ContextState;

/// What the copies of a Context share.
class detail::ContextState {
 public:
  ContextState(Backend backend, int threads, KernelOptions options, Notify notify)
      : backend_(std::move(backend)),
        threads_(threads),
        options_(std::move(options)),
        notify_(std::move(notify)) {}

  const Backend& backend() const { return backend_; }
  Device& device() const { return *backend_.device; }
  Stream& stream() const { return device().main_stream(); }
  OptimizerOps& optimizer_ops() const { return *backend_.optimizer_ops; }
  ModelOps& model_ops() const { return *backend_.model_ops; }
  ActivationPool& pool() { return pool_; }
  UploadRing& uploads() { return uploads_; }
  int threads() const { return threads_; }
  const KernelOptions& kernel_options() const { return options_; }

  /// Recycled memory for `count` values.
  template <class T>
  std::shared_ptr<const Buffer> borrow(Index count) {
    return borrow_bytes(bytes_of<T>(count));
  }
  std::shared_ptr<const Buffer> borrow_bytes(Index bytes);

  /// The weights of built-in layers, which use them without asking an optimizer.
  std::multiset<const void*>& layer_weights() { return layer_weights_; }

  /// Tries the fast paths for a model in `dtype`, once, and reports those that it will not take.
  void enable_fast_paths(DType dtype) const;

 private:
  Backend backend_;
  int threads_;
  KernelOptions options_;
  Notify notify_;
  ActivationPool pool_{device()};
  UploadRing uploads_{device(), stream()};
  std::multiset<const void*> layer_weights_;
};

/// At most a quarter more than `size`, and one of few values: requests that vary can share memory.
Index size_class(Index size);

Context make_cpu_context(int threads, KernelOptions options = {});
Context make_gpu_context(int ordinal, const KernelOptions& options, const Notify& notify);
void print_notice(const std::string& text);

}  // namespace lockstep
