#include "cuda_on_host/threads.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
// The public fibers allocate for each start, and cannot tell AddressSanitizer of a switch.
#include <bit>
#include <boost/context/detail/fcontext.hpp>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"
#include "cuda_on_host/race_detector.hpp"
#include "cuda_on_host/streams.hpp"

uint3 threadIdx;
uint3 blockIdx;
uint3 blockDim;
uint3 gridDim;

namespace lockstep::cuda {
// What the product's kernels declare as `extern __shared__`.
// NOLINTNEXTLINE(*-avoid-c-arrays, misc-use-internal-linkage)
thread_local uint4 dynamic_shared_memory[emulation::kMostSharedBytes / sizeof(uint4)];
}  // namespace lockstep::cuda

namespace lockstep::emulation {
namespace {

namespace context = boost::context::detail;

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMostThreads = 1024;
constexpr std::size_t kStackBytes = 128 << 10;

/// A stack, as AddressSanitizer must be told of it at each switch.
struct Stack {
  const void* bottom = nullptr;
  std::size_t bytes = 0;
};

// A finished thread never returns from the functions that are marked like this. Were they
// instrumented, they would leave poison on its stack for the next thread.
[[gnu::no_sanitize_address]] context::transfer_t switch_to(context::fcontext_t target,
                                                           [[maybe_unused]] Stack stack,
                                                           [[maybe_unused]] bool for_good) {
#ifdef __SANITIZE_ADDRESS__
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(for_good ? nullptr : &fake_stack, stack.bottom, stack.bytes);
#endif
  const context::transfer_t back = context::jump_fcontext(target, nullptr);
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
  return back;
}

/// Runs the blocks of one grid.
class BlockRunner {
 public:
  void run(const std::function<void()>& body) {
    body_ = &body;
    const std::span threads = std::span(threads_).first(blockDim.x);
    std::ranges::fill(threads, Thread{});
    const auto warps = static_cast<unsigned>(ceil_div(blockDim.x, kWarpSize));
    do {
      for (unsigned turn = 0; turn < warps; ++turn) {
        const unsigned first = in_order(turn, warps) * kWarpSize;
        run_warp(first, std::min(kWarpSize, blockDim.x - first));
      }
    } while (release(threads, State::at_barrier));
  }

  void meet_block(std::source_location where) {
    const unsigned number = threads_[threadIdx.x].barriers++;
    races::arrive_at_barrier(number);
    pause(State::at_barrier, where.line());
    races::pass_barrier(number);
  }

  std::uint64_t trade(std::uint64_t value, int lane_mask, std::source_location where) {
    threads_[threadIdx.x].offer = value;
    pause(State::at_shuffle, where.line());
    return traded_[(threadIdx.x ^ lane_mask) % kWarpSize];
  }

  static unsigned in_order(unsigned turn, unsigned count) {
    return backwards ? count - 1 - turn : turn;
  }

  static BlockRunner instance;
  static inline bool backwards = false;

 private:
  enum class State : std::uint8_t { ready, at_shuffle, at_barrier, done };

  struct Thread {
    context::fcontext_t context = nullptr;
    std::byte* stack = nullptr;
    State state = State::ready;
    unsigned line = 0;
    unsigned barriers = 0;
    std::uint64_t offer = 0;
  };

  void run_warp(unsigned first, unsigned count) {
    const std::span lanes = std::span(threads_).subspan(first, count);
    for (;;) {
      for (unsigned turn = 0; turn < count; ++turn) resume(first + in_order(turn, count));
      if (!release(lanes, State::at_shuffle)) return;
      if (count < kWarpSize) die("a shuffle in a warp that is not whole");
      std::ranges::transform(lanes, traded_.begin(), &Thread::offer);
    }
  }

  /// Lets the threads go on if any is waiting in that state, in which case all must be.
  static bool release(std::span<Thread> threads, State state) {
    const auto waiting = std::ranges::find(threads, state, &Thread::state);
    if (waiting == threads.end()) return false;
    const unsigned line = waiting->line;
    for (Thread& thread : threads) {
      if (thread.state != state || thread.line != line)
        die(fmt::format("not all threads reach the barrier or shuffle on line {}", line));
      thread.state = State::ready;
    }
    return true;
  }

  void resume(unsigned index) {
    Thread& thread = threads_[index];
    if (thread.state != State::ready) return;
    if (thread.stack == nullptr) {
      thread.stack = take_stack(free_stacks_[races::identity_of(index)]);
      // Stacks that end on the same cache sets would evict each other.
      const std::size_t bytes =
          kStackBytes - reinterpret_cast<std::uintptr_t>(thread.stack) / kStackBytes % 64 * 64;
      thread.context = context::make_fcontext(thread.stack + bytes, bytes, start);
    }
    threadIdx = {index, 0, 0};
    races::enter(index);
    const context::transfer_t back = switch_to(thread.context, {thread.stack, kStackBytes}, false);
    Thread& paused = threads_[threadIdx.x];
    paused.context = back.fctx;
    if (paused.state == State::done)
      free_stacks_[races::identity_of(index)].push_back(paused.stack);
  }

  /// From a thread that has ended to the next, if that has not begun. Most kernels never wait, and
  /// their whole block then runs without a switch.
  bool hand_stack_on() {
    const unsigned next = backwards ? threadIdx.x - 1 : threadIdx.x + 1;
    if (next >= blockDim.x || threads_[next].stack != nullptr) return false;
    if (races::identity_of(next) != races::identity_of(threadIdx.x)) return false;
    threads_[threadIdx.x].state = State::done;
    threads_[next].stack = threads_[threadIdx.x].stack;
    threadIdx.x = next;
    return true;
  }

  static std::byte* take_stack(std::vector<std::byte*>& free) {
    if (free.empty()) {
      void* stack =
          mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (stack == MAP_FAILED) die("no memory for a thread's stack");
      return static_cast<std::byte*>(stack);
    }
    std::byte* stack = free.back();
    free.pop_back();
    return stack;
  }

  [[gnu::no_sanitize_address]] static void start(context::transfer_t from) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &instance.host_stack_.bottom,
                                    &instance.host_stack_.bytes);
#endif
    instance.host_ = from.fctx;
    races::begin_thread();
    do {
      (*instance.body_)();
    } while (instance.hand_stack_on());
    races::end_thread();
    instance.pause(State::done, 0);
  }

  [[gnu::no_sanitize_address]] void pause(State state, unsigned line) {
    threads_[threadIdx.x].state = state;
    threads_[threadIdx.x].line = line;
    races::leave();
    host_ = switch_to(host_, host_stack_, state == State::done).fctx;
  }

  const std::function<void()>* body_ = nullptr;
  std::array<Thread, kMostThreads> threads_{};
  std::array<std::uint64_t, kWarpSize> traded_{};
  std::array<std::vector<std::byte*>, races::kIdentities> free_stacks_;
  context::fcontext_t host_ = nullptr;
  Stack host_stack_;
};

BlockRunner BlockRunner::instance;

/// Fills the part that was asked for with NaN, and sees that a block leaves the next bytes alone.
void run_block(const std::function<void()>& body, std::size_t shared_bytes) {
  constexpr std::size_t kGuardBytes = 1024;
  constexpr std::byte kNanByte{0xff};
  const auto all = std::as_writable_bytes(std::span(cuda::dynamic_shared_memory));
  const auto watched = all.first(std::min(all.size(), shared_bytes + kGuardBytes));
  std::ranges::fill(watched, kNanByte);
  races::begin_block();
  BlockRunner::instance.run(body);
  races::end_block();
  const auto guard = watched.subspan(shared_bytes);
  if (std::ranges::count(guard, kNanByte) != std::ssize(guard))
    die("a block wrote past its dynamic shared memory");
}

}  // namespace

std::list<Kernel>& kernels() {
  static std::list<Kernel> all;
  return all;
}

Kernel& register_kernel(const char* name, const void* function) noexcept {
  return kernels().emplace_back(Kernel{name, function});
}

std::vector<std::string> idle_kernels() {
  if (kernels().empty()) die("no kernel is registered");
  std::vector<std::string> names;
  for (const Kernel& kernel : kernels()) {
    if (!kernel.has_run) names.push_back(kernel.name);
  }
  return names;
}

void check_addresses(const Kernel& kernel, std::span<const std::uint64_t> words) {
  for (const std::uint64_t word : words) {
    // No count is so large, and no floating-point number so small.
    const bool is_address = word >> 44 != 0 && word >> 48 == 0;
    if (is_address && !device_can_reach(std::bit_cast<const void*>(word), 0)) {
      die(fmt::format("an argument of {} points to pageable or freed memory", kernel.name));
    }
  }
}

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel& kernel, std::function<void()> body) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  const std::size_t shared_bytes = config.dynamicSmemBytes;
  if (grid.y * grid.z * block.y * block.z != 1) die("only flat grids are emulated");
  if (shared_bytes > kernel.most_shared_bytes) return cudaErrorInvalidValue;
  if (grid.x == 0 || block.x == 0 || block.x > kMostThreads) return cudaErrorInvalidConfiguration;
  if (!is_on_current_gpu(config.stream)) return cudaErrorInvalidResourceHandle;
  ++counts().launches;
  ++kernel.launches;
  if (execution == Execution::nothing) return cudaSuccess;
  return enqueue(config.stream, [grid, block, shared_bytes, &kernel, body = std::move(body)] {
    map_all();
    kernel.has_run = true;
    blockDim = {block.x, 1, 1};
    gridDim = {grid.x, 1, 1};
    races::begin_grid();
    BlockRunner::backwards = stream_order() % 2 == 1;
    for (unsigned turn = 0; turn < grid.x; ++turn) {
      blockIdx = {BlockRunner::in_order(turn, grid.x), 0, 0};
      run_block(body, shared_bytes);
    }
    races::end_grid();
    if (after_kernel) after_kernel(kernel);
  });
}

void meet_block(std::source_location where) { BlockRunner::instance.meet_block(where); }

std::uint64_t trade_in_warp(std::uint64_t value, int lane_mask, std::source_location where) {
  return BlockRunner::instance.trade(value, lane_mask, where);
}

}  // namespace lockstep::emulation

// NOLINTNEXTLINE(readability-identifier-naming)
cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr, int value) {
  using namespace lockstep::emulation;
  if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) die("this attribute is not emulated");
  const auto kernel = std::ranges::find(kernels(), func, &Kernel::function);
  if (kernel == kernels().end()) return cudaErrorInvalidDeviceFunction;
  if (value < 0 || std::cmp_greater(value, kMostSharedBytes)) return cudaErrorInvalidValue;
  kernel->most_shared_bytes = value;
  return cudaSuccess;
}
