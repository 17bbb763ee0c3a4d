// Counts what the busiest rank sends, receives and opens in each part of a run.
//
//   mpirun -np RANKS count_scale DATA MODEL OUT ZERO
//
// It stands in front of MPI's calls, through the profiling interface, and in front of open().

#include <fcntl.h>
#include <fmt/format.h>
#include <mpi.h>

#include <array>
#include <atomic>
#include <cstdarg>
#include <span>

#include "lockstep/checkpoints.hpp"
#include "train/state_export.hpp"
#include "train/trainer.hpp"

namespace {

using lockstep::Index;

enum Counter : std::uint8_t { kMessages, kBytes, kCollectives, kOpens, kCounters };
std::array<std::atomic<Index>, kCounters> counters;

void count_message(int bytes) {
  ++counters[kMessages];
  counters[kBytes] += bytes;
}

template <class Work>
void measure(const lockstep::HostGroup& world, const char* part, const Work& work) {
  for (auto& counter : counters) counter = 0;
  work();
  std::array<Index, kCounters> own{};
  std::ranges::copy(counters, own.begin());
  std::array<Index, kCounters> most{};
  for (const auto& theirs : world.all_gather(own))
    std::ranges::transform(most, theirs, most.begin(),
                           [](Index a, Index b) { return std::max(a, b); });
  if (!world.is_root()) return;
  fmt::print("| {} | {} | {} | {} | {} | {} |\n", part, world.size(), most[kMessages],
             most[kBytes] >> 10, most[kCollectives], most[kOpens]);
}

void run(std::span<char*> arguments) {
  using namespace lockstep;
  require(arguments.size() == 5, "usage: count_scale DATA MODEL OUT ZERO");
  const World ranks(MPI_COMM_WORLD, {.threads = 1, .notify = [](const std::string& /*notice*/) {}});
  const Runtime& runtime = runtime_of(ranks);
  const HostGroup& world = runtime.world();
  TrainSettings settings;
  settings.data = {arguments[1]};
  settings.model = arguments[2];
  settings.zero = std::stoi(arguments[4]);
  settings.seq_len = 8;
  settings.global_batch = world.size();
  settings.val_fraction = 0;
  settings.audit_every = 0;  // Or each run() would end with one, which is counted apart below.
  settings.out = arguments[3];
  const std::filesystem::path out = settings.out;

  std::unique_ptr<TrainPlan> plan;
  std::unique_ptr<Trainer> trainer;
  measure(world, "start-up", [&] {
    plan = std::make_unique<TrainPlan>(plan_training(settings, runtime, runtime.notifier()));
    trainer = std::make_unique<Trainer>(ranks, *plan);
    trainer->start_afresh();
  });
  const auto step_to = [&](Index last) {
    plan->settings.stop_after = last;
    trainer->run([](const StepRecord& /*record*/) {});
  };
  measure(world, "checked step", [&] { step_to(1); });
  measure(world, "step", [&] { step_to(2); });
  measure(world, "save", [&] { trainer->optimizer().save(out / "checkpoint"); });
  measure(world, "load", [&] { static_cast<void>(trainer->optimizer().load(out / "checkpoint")); });
  measure(world, "export", [&] { export_model(world, trainer->optimizer(), *plan); });

  plan->settings.audit_every = 1;
  trainer.reset();
  trainer = std::make_unique<Trainer>(ranks, *plan);
  trainer->start_afresh();
  step_to(1);
  measure(world, "audited step", [&] { step_to(2); });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier, cert-dcl50-cpp,
// modernize-avoid-variadic-functions)
extern "C" {

int MPI_Isend(const void* buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
              MPI_Request* request) {
  count_message(count);
  return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Issend(const void* buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
               MPI_Request* request) {
  count_message(count);
  return PMPI_Issend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Irecv(void* buf, int count, MPI_Datatype datatype, int source, int tag, MPI_Comm comm,
              MPI_Request* request) {
  count_message(count);
  return PMPI_Irecv(buf, count, datatype, source, tag, comm, request);
}

int MPI_Ibcast(void* buffer, int count, MPI_Datatype datatype, int root, MPI_Comm comm,
               MPI_Request* request) {
  ++counters[kCollectives];
  counters[kBytes] += count;
  return PMPI_Ibcast(buffer, count, datatype, root, comm, request);
}

int MPI_Iallgather(const void* sendbuf, int sendcount, MPI_Datatype sendtype, void* recvbuf,
                   int recvcount, MPI_Datatype recvtype, MPI_Comm comm, MPI_Request* request) {
  int ranks = 0;
  PMPI_Comm_size(comm, &ranks);
  ++counters[kCollectives];
  counters[kBytes] += Index{recvcount} * ranks;
  return PMPI_Iallgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm, request);
}

int __real_open(const char* path, int flags, ...);

int __wrap_open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const int mode = (flags & O_CREAT) != 0 ? va_arg(rest, int) : 0;
  va_end(rest);
  ++counters[kOpens];
  return __real_open(path, flags, mode);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier, cert-dcl50-cpp,
// modernize-avoid-variadic-functions)

int main(int argc, char** argv) try {
  run({argv, static_cast<std::size_t>(argc)});
  return 0;
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "count_scale: %s\n", error.what()));
  return 1;
}
