#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace specdecode {
namespace {

// Long enough to bridge the Python between two kernels, short enough that an idle engine sleeps.
constexpr std::chrono::microseconds kSpinTime{500};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (holds()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Threads claim ranges as they go, so one that has lost its core holds up no more than its range.
class Pool {
 public:
  explicit Pool(int threads) : threads_(threads) {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
  }

  ~Pool() {
    stopping_ = true;
    wake();
    for (auto& worker : workers_) worker.join();
  }

  int threads() const { return threads_; }

  void run(int64_t count, int64_t grain, Work work, const void* context) {
    work_ = work;
    context_ = context;
    count_ = count;
    grain_.store(grain, std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_ = count;
    if (sleepers_ > 0) wake();
    help();
    while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
  }

 private:
  // Ranges shrink as the work runs out: long ones stream memory well, short ones even out the end.
  void help() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      const int64_t grain = grain_.load(std::memory_order_relaxed);
      const int64_t size = std::min(left, std::max(grain, left / (2 * threads_)));
      if (!unclaimed_.compare_exchange_weak(left, left - size)) continue;
      work_(context_, count_ - left, count_ - left + size);
      unfinished_ -= size;
    }
  }

  void serve() {
    const auto wanted = [&] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
      help();
      if (spin_until(wanted)) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      alarm_.wait(lock, wanted);
      --sleepers_;
    }
  }

  void wake() {
    std::lock_guard lock(mutex_);
    alarm_.notify_all();
  }

  const int threads_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  // The job stays in place until `unfinished_` is zero, so whoever holds a claim may read it.
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> grain_{1};
  Work work_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

std::unique_ptr<Pool> pool;
std::mutex pool_in_use;

}  // namespace

void set_thread_count(int count) {
  const std::lock_guard lock(pool_in_use);
  if (!pool || pool->threads() != count) pool = std::make_unique<Pool>(count);
}

void run_in_parallel(int64_t count, int64_t grain, Work work, const void* context) {
  grain = std::max<int64_t>(grain, 1);
  if (count <= grain) return work(context, 0, count);
  const std::unique_lock lock(pool_in_use, std::try_to_lock);
  if (!lock || !pool || pool->threads() == 1) return work(context, 0, count);
  pool->run(count, grain, work, context);
}

void* scratch(size_t bytes) {
  struct alignas(64) Line { char bytes[64]; };
  thread_local std::vector<Line> lines;
  const size_t needed = bytes / sizeof(Line) + 1;
  if (lines.size() < needed) lines.resize(needed);
  return lines.data();
}

}  // namespace specdecode
