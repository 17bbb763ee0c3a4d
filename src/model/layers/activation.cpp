#include "model/layers/activation.hpp"

#include <map>
#include <memory_resource>
#include <mutex>
#include <vector>

#include "core/error.hpp"

namespace lockstep {

/// The idle buffers, by their bytes. The last to come back goes out first, while it is in the
/// cache.
struct ActivationPool::Shelves {
  struct Shelf {
    std::vector<std::unique_ptr<const Buffer>> idle;
    std::size_t made = 0;
  };

  /// A caller may drop a tensor on any thread.
  std::mutex mutex;
  std::map<Index, Shelf> by_bytes;
};

ActivationPool::ActivationPool(Device& device)
    : device_(device), shelves_(std::make_shared<Shelves>()) {}

Activation ActivationPool::take(DType dtype, Index rows, Index cols, Index most_rows) {
  require(rows <= most_rows, "a micro-batch of {} tokens exceeds the {} planned for", rows,
          most_rows);
  const Index bytes = most_rows * cols * size_of(dtype);
  std::unique_lock lock(shelves_->mutex);
  auto& [idle, made] = shelves_->by_bytes[bytes];
  if (idle.empty()) {
    if (++made > idle.capacity()) idle.reserve(2 * made);  // So that a return cannot fail.
    idle.push_back(std::make_unique<const Buffer>(device_.allocate(bytes)));
    bytes_ += bytes;
  }
  const Buffer* buffer = idle.back().release();
  idle.pop_back();
  lock.unlock();

  const auto give_back = [home = std::weak_ptr(shelves_), bytes](const Buffer* returned) {
    std::unique_ptr<const Buffer> owned(returned);
    if (const std::shared_ptr<Shelves> shelves = home.lock()) {
      const std::scoped_lock held(shelves->mutex);
      shelves->by_bytes[bytes].idle.push_back(std::move(owned));
    }
  };
  // For the loans' counts of references. It never ends, since a loan may be a static object's.
  static auto* const counts = new std::pmr::synchronized_pool_resource;
  return {{buffer->data(), dtype, rows, cols},
          {buffer, give_back, std::pmr::polymorphic_allocator<>(counts)}};
}

}  // namespace lockstep
