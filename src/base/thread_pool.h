#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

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
    dispatch({count, &task, [](const void* context, int index, int thread) {
                (*static_cast<const Task*>(context))(index, thread);
              }});
  }

 private:
  struct Job {
    int count = 0;
    const void* context = nullptr;
    void (*call)(const void* context, int index, int thread) = nullptr;
  };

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

  static constexpr std::size_t kCacheLineBytes = 64;

  // A thread may read job_ only while it has claimed a task, which keeps the job from finishing.
  Job job_;
  std::atomic<int> failed_index_{0};
  std::atomic<bool> stopping_{false};
  alignas(kCacheLineBytes) std::atomic<int> num_unclaimed_{0};
  alignas(kCacheLineBytes) std::atomic<int> num_unfinished_{0};
  std::mutex error_mutex_;
  std::exception_ptr error_;
  Signal work_posted_;
  Signal work_finished_;
  std::vector<std::thread> workers_;
};

}  // namespace graft
