#include "kernels/cpu/threads.hpp"

#include <omp.h>

#include <exception>
#include <vector>

#include "core/cpu/cpu_device.hpp"
#include "kernels/cpu/kernels.hpp"

namespace lockstep::cpu {

void run_tasks(int threads, Index count, void (*call)(const void*, Index), const void* body) {
  std::exception_ptr failure;
  // The team is whole or absent: OpenMP would end and restart threads if its size varied.
#pragma omp parallel for schedule(guided) num_threads(threads) if (count > 1)
  for (Index task = 0; task < count; ++task) {
    try {
      call(body, task);
    } catch (...) {
#pragma omp critical(lockstep_task_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

CoreSet pinned_cores() {
  CoreSet cores;
  if (omp_get_proc_bind() == omp_proc_bind_false) return cores;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    for (const int id : ids) cores.set(id);
  }
  return cores;
}

float* thread_scratch(Index floats) {
  thread_local Buffer scratch;
  if (scratch.bytes() < bytes_of<float>(floats)) {
    scratch = allocate_host_memory(bytes_of<float>(floats));
  }
  return scratch.as<float>();
}

}  // namespace lockstep::cpu
