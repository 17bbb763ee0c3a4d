#include "runtime/tensor_checker.hpp"

#include <algorithm>
#include <limits>

#include "core/cpu/cpu_device.hpp"

namespace lockstep {
namespace {

std::uintptr_t address_of(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data);
}

Index checked_size(const Shape& shape, const std::string& name) {
  try {
    return element_count(shape);
  } catch (const TensorError& error) {
    reject<TensorError>("{}: {}", name, error.what());
  }
}

bool is_dense(const Tensor& tensor) {
  if (tensor.strides.empty()) return true;
  if (tensor.strides.size() != tensor.shape.size()) return false;
  Index expected = 1;
  for (Index axis = std::ssize(tensor.shape) - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

/// What the description says of its own room, and what Lockstep knows of memory that it made.
Index room_of(const Tensor& tensor) {
  Index room = tensor.capacity.value_or(std::numeric_limits<Index>::max());
  if (tensor.memory) {
    const auto used = static_cast<Index>(address_of(tensor) -
                                         reinterpret_cast<std::uintptr_t>(tensor.memory->data()));
    room = std::min(room, (tensor.memory->bytes() - used) / size_of(tensor.dtype));
  }
  return room;
}

void check_memory(const Tensor& tensor, const std::string& name, const Device& device) {
  const Index size = checked_size(tensor.shape, name);
  if (size == 0) return;
  require<TensorError>(tensor.data != nullptr, "{} is null", name);
  require<TensorError>(address_of(tensor) % size_of(tensor.dtype) == 0, "{} is misaligned for {}",
                       name, name_of(tensor.dtype));
  if (!is_dense(tensor)) {
    reject<TensorError>("{} is not dense and row-major: it has the shape {} and the strides {}",
                        name, format_shape(tensor.shape), format_shape(tensor.strides));
  }
  if (room_of(tensor) < size) {
    reject<TensorError>(
        "{} is undersized: the shape {} needs {} elements, and there is room for {}", name,
        format_shape(tensor.shape), size, room_of(tensor));
  }

  const std::string home = device.foreign_home_of(tensor.data);
  require<DeviceError>(
      home.empty(), "{} is in {}, and is needed on {}", name, home,
      device.ordinal() ? fmt::format("GPU {}", device.ordinal().value_or(0)) : "the CPU");
  const Device* maker = tensor.memory ? tensor.memory->gpu() : nullptr;
  require<DeviceError>(maker == nullptr || maker == &device,
                       "{} belongs to another context, and so to another stream", name);
  require<TensorError>(device.foreign_home_of(matrix_view(tensor).address_of(size - 1)).empty(),
                       "{} is undersized: its memory ends before its {} elements do", name, size);
}

}  // namespace

void check_shape_and_dtype(const Shape& shape, DType dtype, const std::string& name) {
  checked_size(shape, name);
  require<TensorError>(is_model_dtype(dtype), "{} must be fp32, bf16 or fp16, not {}", name,
                       name_of(dtype));
}

std::vector<Token> read_ids(const Tensor& ids, const std::string& name) {
  require<TensorError>(ids.dtype == DType::int32, "{} must be int32, not {}", name,
                       name_of(ids.dtype));
  check_memory(ids, name, CpuDevice(1));
  const auto* first = static_cast<const Token*>(ids.data);
  return {first, first + element_count(ids.shape)};
}

TensorView TensorChecker::check(const Tensor& tensor, const std::string& name,
                                Access access) const {
  check_shape_and_dtype(tensor.shape, tensor.dtype, name);
  check_memory(tensor, name, device_);
  require<TensorError>(access == Access::read || !tensor.read_only, "{} is read-only", name);
  return matrix_view(tensor);
}

TensorView TensorChecker::admit(const Tensor& tensor, std::string name, Access access) {
  const TensorView view = check(tensor, name, access);
  if (view.size() > 0)
    extents_.push_back({address_of(tensor), address_of(tensor) + view.bytes(), access,
                        extents_.size(), std::move(name)});
  return view;
}

void TensorChecker::require_apart() {
  std::ranges::sort(extents_, {},
                    [](const Extent& extent) { return std::pair(extent.begin, extent.number); });
  // Of those so far, the ones that reach furthest: among all, and among those that are written.
  const Extent* furthest = nullptr;
  const Extent* furthest_written = nullptr;
  for (const Extent& next : extents_) {
    const Extent* rival = next.access == Access::write ? furthest : furthest_written;
    if (rival != nullptr && rival->end > next.begin) {
      reject<TensorError>("{} overlaps {}; list a tied tensor once, with all its uses", rival->name,
                          next.name);
    }
    const auto reach = [&next](const Extent*& best) {
      if (best == nullptr || best->end < next.end) best = &next;
    };
    reach(furthest);
    if (next.access == Access::write) reach(furthest_written);
  }
}

}  // namespace lockstep
