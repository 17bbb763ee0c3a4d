#include "core/cpu/cpu_stream.hpp"

#include <condition_variable>
#include <cstring>
#include <exception>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

namespace lockstep {
namespace {

class WorkerStream;

/// "The first `tasks` tasks of `stream` have run." With no stream, it has been reached already.
struct Milestone {
  WorkerStream* stream = nullptr;
  Index tasks = 0;

  void await() const;
};

struct CpuEvent final : Event {
  void synchronize() const override { milestone.await(); }

  Milestone milestone;
};

class InlineStream final : public CpuStream {
 public:
  explicit InlineStream(int threads) : CpuStream(threads) {}

  void record(Event& event) override { dynamic_cast<CpuEvent&>(event).milestone = {}; }
  void wait(const Event& event) override { event.synchronize(); }
  void synchronize() override {}
  void drain() noexcept override {}

 private:
  void submit(const CpuTask& task) override { task(); }
};

class WorkerStream final : public CpuStream {
 public:
  explicit WorkerStream(int threads)
      : CpuStream(threads), worker_([this](const std::stop_token& stop) { serve(stop); }) {}

  void record(Event& event) override {
    dynamic_cast<CpuEvent&>(event).milestone = {this, submitted_};
  }

  void wait(const Event& event) override {
    const Milestone milestone = dynamic_cast<const CpuEvent&>(event).milestone;
    if (milestone.stream != nullptr) submit(CpuTask([milestone] { milestone.await(); }));
  }

  void synchronize() override { await(submitted_); }

  void drain() noexcept override {
    std::unique_lock lock(mutex_);
    task_done_.wait(lock, [&] { return completed_ == submitted_; });
  }

  void await(Index tasks) {
    std::unique_lock lock(mutex_);
    task_done_.wait(lock, [&] { return completed_ >= tasks; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  static constexpr Index kQueueLength = 1024;

  void submit(const CpuTask& task) override {
    {
      std::unique_lock lock(mutex_);
      task_done_.wait(lock, [&] { return submitted_ - completed_ < kQueueLength; });
      queue_[submitted_++ % kQueueLength] = task;
    }
    task_queued_.notify_one();
  }

  /// Returns once asked to stop and the queue is empty.
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (task_queued_.wait(lock, stop, [&] { return completed_ < submitted_; })) {
      if (!failure_) {
        const CpuTask& task = queue_[completed_ % kQueueLength];
        lock.unlock();
        const std::exception_ptr failure = attempt(task);
        lock.lock();
        failure_ = failure;
      }
      ++completed_;
      task_done_.notify_all();
    }
  }

  static std::exception_ptr attempt(const CpuTask& task) noexcept {
    try {
      task();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  std::vector<CpuTask> queue_{kQueueLength};
  Index submitted_ = 0;
  Index completed_ = 0;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable_any task_queued_;
  std::condition_variable task_done_;
  std::jthread worker_;  // Last, so that it starts after, and ends before, all that it uses.
};

void Milestone::await() const {
  if (stream != nullptr) stream->await(tasks);
}

}  // namespace

void CpuStream::copy(void* to, const void* from, Index bytes) {
  if (bytes > 0) submit(CpuTask([=] { std::memcpy(to, from, bytes); }));
}

void CpuStream::zero(void* to, Index bytes) {
  if (bytes > 0) submit(CpuTask([=] { std::memset(to, 0, bytes); }));
}

std::unique_ptr<Stream> make_inline_stream(int threads) {
  return std::make_unique<InlineStream>(threads);
}

std::unique_ptr<Stream> make_worker_stream(int threads) {
  return std::make_unique<WorkerStream>(threads);
}

std::unique_ptr<Event> make_cpu_event() { return std::make_unique<CpuEvent>(); }

}  // namespace lockstep
