#include "comm/background_work.hpp"

#include <utility>

namespace lockstep {
namespace {

constinit thread_local const BackgroundWork* work_of_thread = nullptr;

}  // namespace

BackgroundWork::BackgroundWork(std::function<void()> work)
    : thread_([this, work = std::move(work)] {
        work_of_thread = this;
        try {
          work();
        } catch (...) {
          failure_ = std::current_exception();
          has_failed_ = true;
        }
      }) {}

const BackgroundWork* BackgroundWork::current() { return work_of_thread; }

void BackgroundWork::finish() {
  is_awaited_ = true;
  thread_.join();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace lockstep
