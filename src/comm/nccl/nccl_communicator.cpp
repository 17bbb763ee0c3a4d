#include "comm/nccl/nccl_communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "comm/nccl/nccl_session.hpp"
#include "kernels/cuda/kernels.hpp"

namespace lockstep::cuda {
namespace {

/// NCCL refuses two ranks on one GPU only if it takes them to be on one host. NVIDIA does not
/// support this. NCCL reads these once, so they must be set before its first use.
void pose_as_separate_hosts(const HostGroup& world) {
  const auto set = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  };
  set("NCCL_HOSTID", fmt::format("{}-process-{}", world.job().host_name(), getpid()));
  set("NCCL_NET", "Socket");
  if (std::ssize(world.host_ranks()) == world.size()) set("NCCL_SOCKET_IFNAME", "lo");
  for (const char* name : {"NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"})
    set(name, "1");
  for (const char* name : {"NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE", "NCCL_RAS_ENABLE"})
    set(name, "0");
}

/// NCCL rounds a partial sum at every hop, so 16-bit values only travel through it.
bool nccl_may_add(DType dtype) { return size_of(dtype) > 2; }

ncclDataType_t sum_type(DType dtype) {
  switch (dtype) {
    case DType::fp32: return ncclFloat32;
    case DType::fp64: return ncclFloat64;
    case DType::bf16:
    case DType::fp16:
    case DType::int32: break;
  }
  reject_dtype(dtype);
}

/// Sends and receives that NCCL runs together. After a failure it queues no more.
class SendRecvGroup {
 public:
  SendRecvGroup(ncclComm_t comm, cudaStream_t stream) : comm_(comm), stream_(stream) {}

  void send(int peer, const void* data, Index bytes) {
    if (!is_failure(result_))
      result_ = nccl().ncclSend(data, bytes, ncclUint8, peer, comm_, stream_);
  }
  void receive(int peer, void* data, Index bytes) {
    if (!is_failure(result_))
      result_ = nccl().ncclRecv(data, bytes, ncclUint8, peer, comm_, stream_);
  }
  ncclResult_t end() const {
    const ncclResult_t ended = is_open_ ? nccl().ncclGroupEnd() : result_;
    return is_failure(result_) ? result_ : ended;
  }

 private:
  ncclComm_t comm_;
  cudaStream_t stream_;
  ncclResult_t result_ = nccl().ncclGroupStart();
  bool is_open_ = !is_failure(result_);
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const HostGroup& world, CudaDevice& device, bool shares_gpus)
      : world_(world), device_(device), shares_gpus_(shares_gpus), session_(world, device) {}

  Buffer allocate(Index bytes) override {
    return world_.run_and_sync_errors([&] { return device_.allocate(bytes); });
  }

  void reduce_scatter(TensorView data, Stream& stream) override {
    const TensorView own = piece(data, world_.rank());
    if (!nccl_may_add(data.dtype)) return all_to_all_and_add(data, CudaStream::of(stream));
    run(NcclOperation::reduce_scatter, data, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl().ncclReduceScatter(data.data, own.data, own.size(), sum_type(data.dtype),
                                      ncclSum, comm, on);
    });
  }

  void all_gather(TensorView data, Stream& stream) override {
    const TensorView own = piece(data, world_.rank());
    run(NcclOperation::all_gather, data, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl().ncclAllGather(own.data, data.data, own.bytes(), ncclUint8, comm, on);
    });
  }

  void all_reduce(TensorView data, Stream& stream) override {
    require_pieces(data, world_.size());
    if (!nccl_may_add(data.dtype)) {
      reduce_scatter(data, stream);
      return all_gather(data, stream);
    }
    run(NcclOperation::all_reduce, data, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl().ncclAllReduce(data.data, data.data, data.size(), sum_type(data.dtype), ncclSum,
                                  comm, on);
    });
  }

  void all_to_all(TensorView data, TensorView received, Stream& stream) override {
    require_pieces(data, world_.size());
    require_apart(data, received);
    exchange_pieces(NcclOperation::all_to_all, data, received.data, stream);
  }

  void broadcast(TensorView data, int root, Stream& stream) override {
    require_root(root, world_.size());
    run(NcclOperation::broadcast, data, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl().ncclBroadcast(data.data, data.data, data.bytes(), ncclUint8, root, comm, on);
    });
  }

  void send_recv(std::span<const Transfer> sends, std::span<const Transfer> receives,
                 Stream& stream) override {
    if (sends.empty() && receives.empty()) return;
    CudaStream& on = CudaStream::of(stream);
    session_.run(NcclOperation::send_recv, on, [&](ncclComm_t comm) {
      SendRecvGroup group(comm, on.handle());
      for (const auto& [peer, data] : sends) group.send(peer, data.data, data.bytes());
      for (const auto& [peer, data] : receives) group.receive(peer, data.data, data.bytes());
      return group.end();
    });
  }

  std::string transport() const override {
    const int version = nccl_version();
    return fmt::format("NCCL {}.{}.{}{}", version / 10000, version / 100 % 100, version % 100,
                       shares_gpus_ ? " over sockets" : "");
  }

  Index staging_bytes() const override { return staging_bytes_; }

 private:
  TensorView piece(TensorView data, int rank) const {
    const Index size = require_pieces(data, world_.size());
    return data.elements({rank * size, (rank + 1) * size});
  }

  template <class Call>
  void run(NcclOperation operation, TensorView data, Stream& stream, const Call& call) {
    if (data.size() == 0) return;
    CudaStream& on = CudaStream::of(stream);
    session_.run(operation, on, [&](ncclComm_t comm) { return call(comm, on.handle()); });
  }

  /// ncclAlltoAll would do, but exists only from NCCL 2.28.
  void exchange_pieces(NcclOperation operation, TensorView data, void* received, Stream& stream) {
    const Index bytes = data.bytes() / world_.size();
    run(operation, data, stream, [&](ncclComm_t comm, cudaStream_t on) {
      SendRecvGroup group(comm, on);
      for (int peer = 0; peer < world_.size(); ++peer) {
        group.send(peer, data.as<std::byte>() + peer * bytes, bytes);
        group.receive(peer, static_cast<std::byte*>(received) + peer * bytes, bytes);
      }
      return group.end();
    });
  }

  /// As much traffic as a reduce-scatter, with the sums in fp32 and in rank order.
  void all_to_all_and_add(TensorView data, CudaStream& stream) {
    const TensorView own = piece(data, world_.rank());
    const TensorView terms{stream.scratch<std::byte>(data.bytes()), data.dtype, world_.size(),
                           own.size()};
    staging_bytes_ = std::max(staging_bytes_, data.bytes());
    exchange_pieces(NcclOperation::reduce_scatter, data, terms.data, stream);
    sum_in_order(terms, own, stream);
  }

  const HostGroup& world_;
  CudaDevice& device_;
  bool shares_gpus_;
  NcclSession session_;
  Index staging_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(const HostGroup& world, Device& device,
                                                     bool share_gpus, const Notify& notify) {
  if (share_gpus) pose_as_separate_hosts(world);
  // First, in case the start-up is what hangs. https://github.com/pytorch/pytorch/issues/153960
  if (world.run_and_sync_errors(nccl_version) / 100 == NCCL_VERSION(2, 26, 0) / 100) {
    notify(
        "NCCL 2.26 is known to hang with non-blocking communicators, which Lockstep uses; if a "
        "collective times out, move to 2.27 or later");
  }
  return std::make_unique<NcclCommunicator>(world, dynamic_cast<CudaDevice&>(device), share_gpus);
}

}  // namespace lockstep::cuda
