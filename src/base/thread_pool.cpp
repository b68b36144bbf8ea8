#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace graft {
namespace {

// Longer than the idle gaps within and between steps, so that threads do not sleep through them and
// pay the wake-up latency.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kSpinsPerYield = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < kSpinsPerYield; ++i) {
      if (ready()) return;
      relax();
    }
    // With more threads than cores, the awaited thread may need this very core.
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++num_sleepers_;
  changed_.wait(lock, ready);
  --num_sleepers_;
}

void ThreadPool::Signal::notify() {
  if (num_sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) : shares_(std::max(1, num_threads)) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop_workers();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop_workers(); }

void ThreadPool::stop_workers() {
  stopping_ = true;
  work_posted_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(const Job& job) {
  if (job.count <= 1 || workers_.empty()) {
    for (int index = 0; index < job.count; ++index) job.call(job.context, index, 0);
    return;
  }
  job_ = job;
  failed_index_ = job.count;
  num_unfinished_ = job.count;
  for (int share = job.num_shares - 1; share >= 0; --share) {
    shares_[share].num_unclaimed = job.share_begin(share + 1) - job.share_begin(share);
  }
  work_posted_.notify();
  run_claimed_tasks(0);
  work_finished_.wait([this] { return num_unfinished_ == 0; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::run_claimed_tasks(int thread) {
  int num_done = 0;
  const auto num_shares = static_cast<int>(shares_.size());
  for (int turn = 0; turn < num_shares; ++turn) {
    const int share = (thread + turn) % num_shares;
    std::atomic<int>& num_unclaimed = shares_[share].num_unclaimed;
    while (num_unclaimed > 0) {
      // Losers of the race leave the count below zero, until a later job sets it.
      const int unclaimed = num_unclaimed--;
      if (unclaimed <= 0) break;
      run_task(job_.share_begin(share + 1) - unclaimed, thread);
      ++num_done;
    }
  }
  if (num_done > 0 && (num_unfinished_ -= num_done) == 0) work_finished_.notify();
}

void ThreadPool::run_task(int index, int thread) {
  if (index > failed_index_) return;
  try {
    job_.call(job_.context, index, thread);
  } catch (...) {
    const std::lock_guard lock(error_mutex_);
    if (index < failed_index_) {
      failed_index_ = index;
      error_ = std::current_exception();
    }
  }
}

void ThreadPool::work(int thread) {
  while (!stopping_) {
    work_posted_.wait([&] {
      return shares_[thread].num_unclaimed > 0 || shares_[0].num_unclaimed > 0 || stopping_;
    });
    run_claimed_tasks(thread);
  }
}

}  // namespace graft
