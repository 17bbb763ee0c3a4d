// Counts what one training step in bf16 asks of a GPU, on the emulation of CUDA.
//
//   count_step TEXT MODEL SEQUENCES [--launches-only]
//
// The kernels are compiled as for ThreadSanitizer, and this program takes the sanitizer's place.

#include <fmt/format.h>

#include <bitset>
#include <map>
#include <regex>
#include <span>
#include <string>
#include <unordered_map>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"
#include "cuda_on_host/threads.hpp"
#include "train/trainer.hpp"

namespace lockstep {
namespace {

/// The bytes of device memory that one launch reads, or those that it writes.
class Accesses {
 public:
  void note(const void* address, Index bytes) {
    const auto at = reinterpret_cast<std::uintptr_t>(address);
    const auto frame = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
    if (at - frame < kPageBytes) return;  // Most are to the thread's own stack.
    const auto [page, is_new] = pages_.try_emplace(at / kPageBytes);
    if (is_new) page->second.on_device = emulation::holds(emulation::Space::device, address, 1);
    if (!page->second.on_device) return;
    requested_ += bytes;
    page->second.sectors.set(at % kPageBytes / kSectorBytes);
  }

  Index requested() const { return requested_; }
  /// As if a cache served all that is asked for a second time.
  Index distinct() const {
    Index sectors = 0;
    for (const auto& [number, page] : pages_) sectors += static_cast<Index>(page.sectors.count());
    return sectors * kSectorBytes;
  }

 private:
  static constexpr Index kPageBytes = 4096;
  static constexpr Index kSectorBytes = 32;

  struct Page {
    bool on_device = false;
    std::bitset<kPageBytes / kSectorBytes> sectors;
  };

  std::unordered_map<std::uintptr_t, Page> pages_;
  Index requested_ = 0;
};

struct Row {
  Index launches = 0;
  Index requested = 0;
  Index distinct = 0;

  void add(const Row& other) {
    *this = {launches + other.launches, requested + other.requested, distinct + other.distinct};
  }
};

struct Ledger {
  Accesses reads;
  Accesses writes;
  std::map<std::string, Row> rows;
};

/// Null until the step begins.
Ledger* ledger = nullptr;

Row& row_of(const emulation::Kernel& kernel) {
  std::smatch name;
  std::regex_search(kernel.name, name, std::regex(R"(kKernel = .*?(\w+)_kernel)"));
  return ledger->rows[name[1]];
}

void close_launch(const emulation::Kernel& kernel) {
  for (Accesses* accesses : {&ledger->reads, &ledger->writes}) {
    row_of(kernel).add({0, accesses->requested(), accesses->distinct()});
    *accesses = {};
  }
}

void print(const std::string& name, const Row& row) {
  fmt::print("| {} | {} | {:.1f} | {:.1f} |\n", name, row.launches,
             1e-6 * static_cast<double>(row.requested), 1e-6 * static_cast<double>(row.distinct));
}

void print_table() {
  for (const emulation::Kernel& kernel : emulation::kernels())
    row_of(kernel).launches += kernel.launches;
  const emulation::Counts& counts = emulation::counts();
  ledger->rows["(memset)"] = {counts.memsets, counts.memset_bytes, counts.memset_bytes};
  ledger->rows["(matmul)"] = {counts.matmuls};
  ledger->rows["(sort)"] = {counts.sorts};
  ledger->rows["(attention)"] = {counts.fused_attentions + counts.fused_attention_backwards};

  fmt::print("| Kernel | Launches | MB requested | MB distinct |\n|---|---|---|---|\n");
  Row all;
  Row model;
  for (const auto& [name, row] : ledger->rows) {
    if (row.launches > 0) print(name, row);
    all.add(row);
    if (name != "analyse" && name != "fold_stats" && name != "decide" && name != "coefficients" &&
        name != "adamw")
      model.add(row);
  }
  print("Forward and backward", model);
  print("The whole step", all);
}

void count_step(std::span<char*> arguments) {
  const bool launches_only = arguments.size() > 4;
  TrainSettings settings;
  settings.data = {arguments[1]};
  settings.model = arguments[2];
  settings.global_batch = std::stoll(arguments[3]);
  settings.dtype = DType::bf16;
  settings.budget.steps = 1;
  settings.val_fraction = 0;
  settings.check_every = 0;
  const World world(MPI_COMM_WORLD, {.device = DeviceChoice::cuda});
  const TrainPlan plan = plan_training(settings, runtime_of(world), print_notice);
  // Before the work is cut short, since the fast paths must prove right.
  runtime_of(world).enable_fast_paths(settings.dtype);
  emulation::execution =
      launches_only ? emulation::Execution::nothing : emulation::Execution::own_kernels;
  Trainer trainer(world, plan);
  launches_only ? trainer.optimizer().broadcast_weights() : trainer.start_afresh();
  world.context().synchronize();

  static Ledger of_the_step;
  ledger = &of_the_step;
  emulation::after_kernel = close_launch;
  emulation::counts() = {};
  for (emulation::Kernel& kernel : emulation::kernels()) kernel.launches = 0;
  trainer.run([](const StepRecord& /*record*/) {});
  world.context().synchronize();
  print_table();
}

void note(Accesses Ledger::* kind, const void* address, Index bytes) {
  if (ledger != nullptr) (ledger->*kind).note(address, bytes);
}

}  // namespace
}  // namespace lockstep

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming, *-internal-linkage)
extern "C" {

void __tsan_read_range(const void* address, std::size_t bytes) {
  note(&lockstep::Ledger::reads, address, static_cast<lockstep::Index>(bytes));
}
void __tsan_write_range(const void* address, std::size_t bytes) {
  note(&lockstep::Ledger::writes, address, static_cast<lockstep::Index>(bytes));
}

#define LOCKSTEP_ACCESSES_OF(bytes)                                                   \
  void __tsan_read##bytes(const void* address) { __tsan_read_range(address, bytes); } \
  void __tsan_write##bytes(const void* address) { __tsan_write_range(address, bytes); }
LOCKSTEP_ACCESSES_OF(1)
LOCKSTEP_ACCESSES_OF(2)
LOCKSTEP_ACCESSES_OF(4)
LOCKSTEP_ACCESSES_OF(8)
LOCKSTEP_ACCESSES_OF(16)

void __tsan_init() {}
void __tsan_func_entry(const void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void** /*place*/, void* /*value*/) {}
char __tsan_atomic8_load(const volatile char* address, int /*order*/) { return *address; }
}
// NOLINTEND(*-reserved-identifier, *-identifier-naming, *-internal-linkage)

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  lockstep::require(argc == 4 || (argc == 5 && std::string(arguments[4]) == "--launches-only"),
                    "usage: count_step TEXT MODEL SEQUENCES [--launches-only]");
  lockstep::count_step(arguments);
} catch (const std::exception& error) {
  lockstep::print_notice(error.what());
  return 1;
}
