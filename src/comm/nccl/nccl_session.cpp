#include "comm/nccl/nccl_session.hpp"

#include <chrono>
#include <cstdlib>
#include <exception>

#include "core/error.hpp"
#include "core/nap.hpp"
#include "kernels/cuda/kernels.hpp"

namespace lockstep::cuda {
namespace {

const char* describe(NcclOperation operation) {
  switch (operation) {
    case NcclOperation::start_up: return "the start-up of NCCL";
    case NcclOperation::reduce_scatter: return "a reduce-scatter";
    case NcclOperation::all_gather: return "an all-gather";
    case NcclOperation::all_reduce: return "an all-reduce";
    case NcclOperation::all_to_all: return "an all-to-all";
    case NcclOperation::broadcast: return "a broadcast";
    case NcclOperation::send_recv: return "a send and receive";
    case NcclOperation::shutdown: return "the shutdown of NCCL";
    default: return "the background";
  }
}

std::string describe_failure(NcclOperation operation, ncclResult_t result) {
  const std::string detail = nccl().ncclGetLastError(nullptr);
  // NCCL opens its peers' GPUs by number, which a cgroup of one GPU forbids.
  const char* cure = detail.find("invalid device ordinal") == std::string::npos
                         ? ""
                         : ". Let each rank see all of its host's GPUs: under Slurm, ask for "
                           "--gpus-per-node in place of --gpus-per-task";
  return fmt::format("NCCL failed in {}, {}: {}{}{}{}", describe(operation), current_moment(),
                     nccl().ncclGetErrorString(result), detail.empty() ? "" : ": ", detail, cure);
}

void require_recent() {
  // In old ones, an abort from another thread does not stop a call that is under way.
  constexpr int kOldest = NCCL_VERSION(2, 21, 0);
  if (nccl_version() < kOldest)
    throw Error(fmt::format("NCCL 2.21 or later is needed, and this is {}", nccl_version()));
}

/// CUDA's exit handlers free the beacon, under the watchdog of any session that is still alive.
/// This handler is registered after them, and so runs first.
const std::atomic<bool>& process_is_exiting() {
  static std::atomic<bool> exiting = false;
  [[maybe_unused]] static const int registered = std::atexit([] {
    exiting = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // For a poll that has begun.
  });
  return exiting;
}

ncclUniqueId share_unique_id(const HostGroup& world) {
  // Loading NCCL can fail on any rank, so all do it here.
  const ncclUniqueId own = world.run_and_sync_errors([&] {
    const NcclApi& api = nccl();
    require_recent();
    ncclUniqueId id{};
    const ncclResult_t result = world.is_root() ? api.ncclGetUniqueId(&id) : ncclSuccess;
    if (result != ncclSuccess) throw Error(describe_failure(NcclOperation::start_up, result));
    return id;
  });
  return world.all_gather(own).front();
}

}  // namespace

NcclSession::NcclSession(const HostGroup& world, CudaDevice& device)
    : world_(world),
      device_(device),
      order_(CollectiveOrder::of_gpu(device.ordinal().value_or(0))),
      beacon_(device.allocate_pinned(sizeof(Beacon))) {
  *beacon_.as<Beacon>() = 0;
  const ncclUniqueId id = share_unique_id(world);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;  // Only such a communicator can be aborted safely.
  ncclComm_t comm = nullptr;
  const ncclResult_t result =
      nccl().ncclCommInitRankConfig(&comm, world.size(), id, world.rank(), &config);
  comm_ = comm;
  try {
    settle(NcclOperation::start_up, result);
  } catch (const Error&) {
    end(false);
    throw;
  }
  // An abort waits until all captured graphs are gone, so it is not for the thread that owns them.
  watchdog_ = std::jthread([this](const std::stop_token& stop) {
    watch(stop);
    if (device_.has_failed()) abort();
  });
}

NcclSession::~NcclSession() {
  // After an error the other ranks may never come to an orderly end.
  end(std::uncaught_exceptions() == 0 && try_to_finalize());
}

bool NcclSession::try_to_finalize() noexcept {
  try {
    settle(NcclOperation::shutdown, with_communicator(nccl().ncclCommFinalize));
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): for want of a thread, the process may as well end
void NcclSession::end(bool finalized) noexcept {
  std::string operation = describe(NcclOperation::shutdown);
  if (device_.has_failed()) operation += fmt::format(" (after: {})", device_.failure());
  constexpr double kGraceSeconds = 3;
  StallPolicy policy = world_.job().stall_policy();
  policy.timeout += kGraceSeconds;
  const Watchdog blocking(policy, operation.c_str());
  if (!finalized) abort();
  watchdog_ = {};
  if (ncclComm_t comm = comm_.exchange(nullptr)) static_cast<void>(nccl().ncclCommDestroy(comm));
}

std::unique_lock<std::timed_mutex> NcclSession::take_turn() {
  // An abort holds the lock until all captured graphs are gone, which may need this thread to
  // throw.
  for (;;) {
    std::unique_lock lock(calling_, std::chrono::milliseconds(10));
    device_.throw_if_failed();
    if (lock) return lock;
  }
}

void NcclSession::light_beacon(NcclOperation operation, CudaStream& stream) {
  signal(beacon_.as<Beacon>(), static_cast<std::uint8_t>(operation), stream);
}

ncclResult_t NcclSession::state() const {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = nccl().ncclCommGetAsyncError(comm_, &state);
  return is_failure(result) ? result : state;
}

void NcclSession::settle(NcclOperation operation, ncclResult_t result) {
  for (Deadline deadline(world_, describe(operation)); result == ncclInProgress;) {
    if (!keeps_to(deadline)) device_.throw_if_failed();
    std::this_thread::yield();
    result = with_communicator([this](ncclComm_t /*comm*/) { return state(); });
  }
  if (result == ncclSuccess && operation != NcclOperation::shutdown) {
    // Some versions clear up after a call only in the next one on its communicator, and crash if
    // one on another communicator comes first.
    int ranks = 0;
    result = with_communicator([&](ncclComm_t comm) { return nccl().ncclCommCount(comm, &ranks); });
  }
  if (result == ncclSuccess) return;
  device_.fail(describe_failure(operation, result));
  device_.throw_if_failed();
}

bool NcclSession::keeps_to(Deadline& deadline) {
  try {
    deadline.check();
    return true;
  } catch (const Error& error) {
    device_.fail(error.what());
    return false;
  }
}

void NcclSession::watch(const std::stop_token& stop) {
  Beacon last = 0;
  std::optional<Deadline> deadline;
  const std::atomic<bool>& exiting = process_is_exiting();
  while (nap(stop, std::chrono::milliseconds(20)) && !exiting && comm_ != nullptr &&
         !device_.has_failed()) {
    const Beacon beacon = std::atomic_ref(*beacon_.as<Beacon>()).load();
    const auto operation = static_cast<NcclOperation>(beacon % kBeaconCodes);
    if (std::exchange(last, beacon) != beacon) deadline.reset();
    if (operation != NcclOperation::none && !deadline)
      deadline.emplace(world_, describe(operation));
    if (deadline && !keeps_to(*deadline)) return;

    ncclResult_t result = ncclSuccess;
    if (const std::unique_lock lock(calling_, std::try_to_lock); lock && comm_ != nullptr)
      result = state();
    if (is_failure(result)) return device_.fail(describe_failure(operation, result));
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): a library that has made a handle is loaded
void NcclSession::abort() noexcept {
  // A call that holds the lock for this long is stuck behind the very kernel that must be ended.
  const std::unique_lock lock(calling_, std::chrono::seconds(1));
  if (ncclComm_t comm = comm_.exchange(nullptr)) static_cast<void>(nccl().ncclCommAbort(comm));
}

}  // namespace lockstep::cuda
