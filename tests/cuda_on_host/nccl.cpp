// NCCL over MPI, as its manual describes a non-blocking communicator. Messages use MPI_COMM_WORLD,
// which the product only ever duplicates, with a tag for each communicator.

#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"
#include "cuda_on_host/streams.hpp"

namespace lockstep::emulation {
namespace {

using Bytes = std::vector<std::byte>;

struct Address {
  int process;
  int tag;
};

struct Member {
  int process;
  int rank;
  int gpu;
  std::size_t host;
};

struct Group {
  int rank = 0;
  int tag = 0;
  /// By rank.
  std::vector<Member> members;
  std::atomic<bool> aborted = false;
  std::atomic<bool> broken = false;

  int size() const { return static_cast<int>(members.size()); }
};

/// What the ranks of a collective must agree on. It travels ahead of the data.
struct Signature {
  enum class Call : std::uint8_t { reduce_scatter, all_reduce, all_gather, broadcast, send } call;
  ncclDataType_t type;
  int root;
  std::size_t count;

  bool operator==(const Signature&) const = default;
};

struct Transfer {
  int peer;
  Signature signature;
  std::span<std::byte> memory;
};

/// Sends, receives, and then puts together what has come. It reads its inputs when it starts, and
/// writes its outputs when it ends.
struct Exchange {
  std::shared_ptr<Group> group;
  std::vector<Transfer> sends{};
  std::vector<Transfer> receives{};
  /// Whether all receives go to one place, as terms of a sum.
  bool sums = false;

  bool started = false;
  std::vector<MPI_Request> requests{};
  std::list<Bytes> outgoing{};
  std::vector<Bytes> incoming{};

  bool operator()() {
    if (group->aborted) {
      static std::list<Bytes> abandoned;  // MPI may still read them.
      abandoned.splice(abandoned.end(), outgoing);
      return true;
    }
    if (!std::exchange(started, true)) start();
    while (incoming.size() < receives.size() && try_to_receive(receives[incoming.size()])) {
    }
    int sent = 0;
    PMPI_Testall(static_cast<int>(requests.size()), requests.data(), &sent, MPI_STATUSES_IGNORE);
    if (sent == 0 || incoming.size() < receives.size()) return false;
    finish();
    return true;
  }

  void start() {
    for (const Transfer& send : sends) {
      map(send.memory.data());
      Bytes& message = outgoing.emplace_back(sizeof(Signature) + send.memory.size());
      std::memcpy(message.data(), &send.signature, sizeof(Signature));
      std::ranges::copy(send.memory, message.begin() + sizeof(Signature));
      MPI_Isend(message.data(), static_cast<int>(message.size()), MPI_BYTE,
                group->members[send.peer].process, group->tag, MPI_COMM_WORLD,
                &requests.emplace_back());
    }
  }

  bool try_to_receive(const Transfer& receive) {
    int found = 0;
    int bytes = 0;
    MPI_Status status;
    MPI_Iprobe(group->members[receive.peer].process, group->tag, MPI_COMM_WORLD, &found, &status);
    if (found == 0) return false;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Bytes& message = incoming.emplace_back(bytes);
    MPI_Recv(message.data(), bytes, MPI_BYTE, status.MPI_SOURCE, group->tag, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    Signature theirs{};
    std::memcpy(&theirs, message.data(), sizeof theirs);
    if (theirs != receive.signature)
      die("the ranks differ in a collective's kind, type, root or count");
    message.erase(message.begin(), message.begin() + sizeof theirs);
    return true;
  }

  void finish() const {
    for (std::size_t i = 0; i < receives.size(); ++i) {
      map(receives[i].memory.data());
      if (!sums || i == 0) {
        std::ranges::copy(incoming[i], receives[i].memory.begin());
      } else if (receives[i].signature.type == ncclFloat64) {
        add<double>(incoming[i], receives[i].memory);
      } else {
        add<float>(incoming[i], receives[i].memory);
      }
    }
  }

  template <class T>
  static void add(const Bytes& terms, std::span<std::byte> sums) {
    for (std::size_t i = 0; i < terms.size() / sizeof(T); ++i)
      reinterpret_cast<T*>(sums.data())[i] += reinterpret_cast<const T*>(terms.data())[i];
  }
};

}  // namespace
}  // namespace lockstep::emulation

using namespace lockstep;
using namespace lockstep::emulation;

// NOLINTBEGIN(readability-identifier-naming): NCCL's header names these.

struct ncclComm {
  std::shared_ptr<Group> group = std::make_shared<Group>();
  /// What the last call has still to do. That happens only once its caller has polled, so that an
  /// event recorded any sooner is too early.
  std::function<void()> pending;
  std::thread::id caller;

  ncclResult_t defer(std::function<void()> rest) {
    if (pending) return ncclInvalidUsage;
    pending = std::move(rest);
    caller = std::this_thread::get_id();
    return ncclInProgress;
  }

  ncclResult_t submit(const Exchange& exchange, cudaStream_t stream) {
    const auto is_on_device = [](const Transfer& transfer) {
      return holds(Space::device, transfer.memory.data(), std::ssize(transfer.memory));
    };
    if (!is_stream(stream) || !std::ranges::all_of(exchange.sends, is_on_device) ||
        !std::ranges::all_of(exchange.receives, is_on_device))
      return ncclInvalidArgument;
    return defer([=] { enqueue(stream, exchange.group.get(), exchange); });
  }
};

namespace lockstep::emulation {
namespace {

/// The sends and receives between ncclGroupStart() and ncclGroupEnd().
struct OpenGroup {
  Exchange exchange{};
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
};

std::unique_ptr<OpenGroup> open_group;
std::shared_ptr<Group> newest_group;
std::atomic<std::thread::id> gpu_thread;

/// Piece `index` of an array of pieces that `signature` describes.
std::span<std::byte> piece(const void* array, const Signature& signature, int index = 0) {
  std::size_t bytes = signature.count;
  if (signature.type == ncclFloat32) bytes *= 4;
  if (signature.type == ncclFloat64) bytes *= 8;
  if (bytes == signature.count && signature.type != ncclUint8 && bytes > 0)
    die("only bytes, fp32 and fp64 are emulated: NCCL rounds 16-bit sums at every hop");
  return {static_cast<std::byte*>(const_cast<void*>(array)) + index * bytes, bytes};
}

/// Two buffers may overlap only if the small one is piece `index` of the large one's `pieces`.
bool overlaps_wrongly(const void* small, const void* large, const Signature& signature, int index,
                      int pieces) {
  const std::span own = piece(small, signature);
  const bool apart = !std::less{}(own.data(), piece(large, signature, pieces).data()) ||
                     !std::less<const void*>{}(large, own.data() + own.size());
  return !apart && own.data() != piece(large, signature, index).data();
}

ncclResult_t reduce(const void* input, void* output, const Signature& signature, ncclRedOp_t op,
                    ncclComm_t comm, cudaStream_t stream) {
  const Group& group = *comm->group;
  const bool scatters = signature.call == Signature::Call::reduce_scatter;
  if (op != ncclSum || signature.type == ncclUint8 ||
      overlaps_wrongly(output, input, signature, scatters ? group.rank : 0,
                       scatters ? group.size() : 1))
    return ncclInvalidArgument;
  Exchange exchange{.group = comm->group, .sums = true};
  for (int peer = 0; peer < group.size(); ++peer) {
    exchange.sends.push_back({peer, signature, piece(input, signature, scatters ? peer : 0)});
    // As round a ring, and so not in rank order.
    exchange.receives.push_back({(peer + 1 + (scatters ? group.rank : 0)) % group.size(), signature,
                                 piece(output, signature)});
  }
  return comm->submit(exchange, stream);
}

ncclResult_t add_to_group(bool sends, const Transfer& transfer, ncclComm_t comm,
                          cudaStream_t stream) {
  if (!open_group) die("a send or receive outside a group, where its peer's would wait for it");
  if (transfer.peer < 0 || transfer.peer >= comm->group->size()) return ncclInvalidArgument;
  open_group->comm = comm;
  open_group->stream = stream;
  open_group->exchange.group = comm->group;
  (sends ? open_group->exchange.sends : open_group->exchange.receives).push_back(transfer);
  return ncclSuccess;
}

/// Everybody tells the process that made the id, which tells everybody.
std::vector<Member> meet(const Address& address, const Member& self, int ranks) {
  std::vector<Member> members(ranks);
  const auto table_bytes = static_cast<int>(bytes_of<Member>(ranks));
  if (self.process != address.process) {
    MPI_Send(&self, sizeof self, MPI_BYTE, address.process, address.tag, MPI_COMM_WORLD);
    MPI_Recv(members.data(), table_bytes, MPI_BYTE, address.process, address.tag, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    return members;
  }
  members.at(self.rank) = self;
  for (int arrived = 1; arrived < ranks; ++arrived) {
    Member member{};
    MPI_Recv(&member, sizeof member, MPI_BYTE, MPI_ANY_SOURCE, address.tag, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    members.at(member.rank) = member;
  }
  for (const Member& member : members) {
    if (member.rank != self.rank)
      MPI_Send(members.data(), table_bytes, MPI_BYTE, member.process, address.tag, MPI_COMM_WORLD);
  }
  return members;
}

int this_process() {
  int process = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &process);
  return process;
}

}  // namespace

void break_newest_communicator() { newest_group->broken = true; }

}  // namespace lockstep::emulation

/// The product polls this in every wait for a peer, which may itself be waiting for a collective.
int MPI_Testall(int count, MPI_Request* array_of_requests, int* flag,
                MPI_Status* array_of_statuses) {
  const int status = PMPI_Testall(count, array_of_requests, flag, array_of_statuses);
  if (*flag == 0 && std::this_thread::get_id() == gpu_thread) advance_collectives();
  return status;
}

ncclResult_t ncclGetVersion(int* version) {
  *version = faults().nccl_version != 0 ? faults().nccl_version : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return faults().confined_gpus ? "Cuda failure 101 'invalid device ordinal'" : "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  static int made = 0;
  const Address address{this_process(), ++made * 64 + this_process()};
  std::memcpy(uniqueId, &address, sizeof address);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  if (config == nullptr || config->blocking != 0)
    die("a blocking communicator, which cannot be aborted");
  if (rank < 0 || rank >= nranks) return ncclInvalidArgument;
  if (faults().confined_gpus) return ncclUnhandledCudaError;
  Address address{};
  std::memcpy(&address, &commId, sizeof address);
  const char* name = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  static const std::size_t host = std::hash<std::string>{}(name != nullptr ? name : "");
  const Member self{this_process(), rank, physical_gpu(), host};
  const std::vector<Member> members = meet(address, self, nranks);
  const auto is_on_this_gpu = [&](const Member& member) {
    return member.gpu == self.gpu && member.host == self.host;
  };
  if (std::ranges::count_if(members, is_on_this_gpu) > 1) return ncclInvalidUsage;

  gpu_thread = std::this_thread::get_id();
  *comm = new ncclComm;
  newest_group = (*comm)->group;
  (*comm)->group->rank = rank;
  (*comm)->group->tag = address.tag;
  (*comm)->group->members = members;
  return (*comm)->defer([] {});
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm->pending && comm->caller == std::this_thread::get_id())
    std::exchange(comm->pending, nullptr)();
  *asyncError = comm->pending ? ncclInProgress : ncclSuccess;
  if (comm->group->broken) *asyncError = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->group->size();
  return comm->pending ? ncclInvalidArgument : ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return comm->defer([] { wait_for_all_streams(); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->pending) die("a communicator was destroyed during a call");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  while (abort_is_stuck) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  comm->group->aborted = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, std::size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return reduce(sendbuff, recvbuff, {Signature::Call::reduce_scatter, datatype, 0, recvcount}, op,
                comm, stream);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, std::size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return reduce(sendbuff, recvbuff, {Signature::Call::all_reduce, datatype, 0, count}, op, comm,
                stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, std::size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  const Signature signature{Signature::Call::all_gather, datatype, 0, sendcount};
  if (overlaps_wrongly(sendbuff, recvbuff, signature, comm->group->rank, comm->group->size()))
    return ncclInvalidArgument;
  Exchange exchange{comm->group};
  for (int peer = 0; peer < comm->group->size(); ++peer) {
    exchange.sends.push_back({peer, signature, piece(sendbuff, signature)});
    exchange.receives.push_back({peer, signature, piece(recvbuff, signature, peer)});
  }
  return comm->submit(exchange, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, std::size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  const Signature signature{Signature::Call::broadcast, datatype, root, count};
  if (root < 0 || root >= comm->group->size()) return ncclInvalidArgument;
  Exchange exchange{.group = comm->group,
                    .receives = {{root, signature, piece(recvbuff, signature)}}};
  for (int peer = 0; peer < comm->group->size() && comm->group->rank == root; ++peer) {
    exchange.sends.push_back({peer, signature, piece(sendbuff, signature)});
  }
  return comm->submit(exchange, stream);
}

ncclResult_t ncclGroupStart() {
  if (open_group) die("groups within groups are not emulated");
  open_group = std::make_unique<OpenGroup>();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const Signature signature{Signature::Call::send, datatype, 0, count};
  return add_to_group(true, {peer, signature, piece(sendbuff, signature)}, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const Signature signature{Signature::Call::send, datatype, 0, count};
  return add_to_group(false, {peer, signature, piece(recvbuff, signature)}, comm, stream);
}

ncclResult_t ncclGroupEnd() {
  const std::unique_ptr<OpenGroup> group = std::move(open_group);
  if (!group) return ncclInvalidUsage;
  return group->comm != nullptr ? group->comm->submit(group->exchange, group->stream) : ncclSuccess;
}

// NOLINTEND(readability-identifier-naming)
