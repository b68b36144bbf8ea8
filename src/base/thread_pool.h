#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/arithmetic.h"

namespace graft {

// Runs numbered tasks on a fixed set of threads, including the caller's. Threads claim tasks one at
// a time, so a descheduled thread delays only the task that it has started. A waiting thread spins
// briefly, then sleeps.
class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int num_threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`, with thread < num_threads(), and
  // returns when all have ended. If tasks throw, those not yet begun are dropped and the exception
  // of the lowest index is rethrown. One caller at a time; tasks may not call run().
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(job_of(count, task, 1));
  }

  // As run(), but each thread starts on its own consecutive share of the tasks, and only then helps
  // with the others'. Jobs that order their tasks alike thus find their data in the same core's
  // cache.
  template <class Task>
  void run_in_shares(int count, const Task& task) {
    dispatch(job_of(count, task, num_threads()));
  }

 private:
  static constexpr std::size_t kCacheLineBytes = 64;

  struct Job {
    int count = 0;
    const void* context = nullptr;
    void (*call)(const void* context, int index, int thread) = nullptr;
    int num_shares = 0;

    [[nodiscard]] int share_begin(int share) const {
      return static_cast<int>(ceil_div(product(count, share), num_shares));
    }
  };

  struct alignas(kCacheLineBytes) Share {
    std::atomic<int> num_unclaimed{0};
  };

  template <class Task>
  static Job job_of(int count, const Task& task, int num_shares) {
    return {count, &task,
            [](const void* context, int index, int thread) {
              (*static_cast<const Task*>(context))(index, thread);
            },
            num_shares};
  }

  // Lets threads wait for a change to an atomic, at no cost to the notifier unless they sleep.
  class Signal {
   public:
    template <class Ready>
    void wait(const Ready& ready);
    void notify();

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> num_sleepers_{0};
  };

  void dispatch(const Job& job);
  void run_claimed_tasks(int thread);
  void run_task(int index, int thread);
  void work(int thread);
  void stop_workers();

  // A thread may read job_ only while it has claimed a task, which keeps the job from finishing.
  Job job_;
  std::atomic<int> failed_index_{0};
  std::atomic<bool> stopping_{false};
  std::vector<Share> shares_;  // one for each thread
  alignas(kCacheLineBytes) std::atomic<int> num_unfinished_{0};
  std::mutex error_mutex_;
  std::exception_ptr error_;
  Signal work_posted_;
  Signal work_finished_;
  std::vector<std::thread> workers_;
};

}  // namespace graft
