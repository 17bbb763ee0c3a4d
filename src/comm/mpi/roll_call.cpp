#include "comm/mpi/roll_call.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/nap.hpp"
#include "core/stopwatch.hpp"

namespace lockstep {
namespace {

constexpr const char* kRollCall = "a roll call";
/// A message is only its tag: this, or a RankStatus. So no buffer need outlive a send.
constexpr int kQuestion = 100;

/// Held by a listener while it polls.
constinit std::mutex polling;
/// Listeners of earlier ones are silent.
constinit std::atomic<Index> current_generation = 0;

}  // namespace

void RollCall::silence_all() {
  const std::scoped_lock lock(polling);
  ++current_generation;
}

RollCall::RollCall(MPI_Comm comm, const Job& job)
    : comm_(comm, job.stall_policy()),
      job_(job),
      rank_(comm_.rank()),
      generation_(current_generation),
      answers_(comm_.size()) {
  // A program may finalize MPI while this lives. That starts by deleting MPI_COMM_SELF's
  // attributes.
  const auto end_thread = [](MPI_Comm /*self*/, int /*key*/, void* thread, void* /*nothing*/) {
    *static_cast<std::jthread*>(thread) = {};
    return MPI_SUCCESS;
  };
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, end_thread, &finalize_hook_, nullptr),
            kRollCall);
  check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, finalize_hook_, &listener_), kRollCall);
  listener_ = std::jthread([this](const std::stop_token& stop) {
    while (nap(stop, std::chrono::milliseconds(50))) listen();
  });
}

RollCall::~RollCall() {
  listener_ = {};
  if (mpi_is_finalized()) return;
  MPI_Comm_delete_attr(MPI_COMM_SELF, finalize_hook_);
  MPI_Comm_free_keyval(&finalize_hook_);
}

void RollCall::signal(int rank, int tag) const {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Isend(nullptr, 0, MPI_BYTE, rank, tag, comm_.get(), &request), kRollCall);
  check_mpi(MPI_Request_free(&request), kRollCall);
}

void RollCall::listen() noexcept {
  // A probe that finds nothing only then fetches from the network, and perhaps only now and then.
  constexpr int kProbes = 16;
  try {
    const std::scoped_lock lock(polling);
    if (generation_ != current_generation) return;
    for (int misses = 0; misses < kProbes;) {
      int found = 0;
      MPI_Status message{};
      check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_.get(), &found, &message), kRollCall);
      if (found == 0) {
        ++misses;
        continue;
      }
      check_mpi(MPI_Recv(nullptr, 0, MPI_BYTE, message.MPI_SOURCE, message.MPI_TAG, comm_.get(),
                         MPI_STATUS_IGNORE),
                kRollCall);
      if (message.MPI_TAG == kQuestion) {
        signal(message.MPI_SOURCE, static_cast<int>(job_.own_status()));
      } else {
        answers_[message.MPI_SOURCE] = static_cast<RankStatus>(message.MPI_TAG);
      }
    }
  } catch (const std::exception&) {
    return;  // Whoever asks will find this rank silent, and say so.
  }
}

std::vector<RankStatus> RollCall::ask(double seconds) {
  const std::scoped_lock lock(asking_);
  for (int rank = 0; rank < std::ssize(answers_); ++rank) {
    answers_[rank] = rank == rank_ ? RankStatus::waiting : RankStatus::silent;
    if (rank != rank_) signal(rank, kQuestion);
  }
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    std::vector<RankStatus> statuses(answers_.begin(), answers_.end());
    if (std::ranges::count(statuses, RankStatus::silent) == 0 || waited.seconds() > seconds)
      return statuses;
  }
}

}  // namespace lockstep
