// Prints the most bytes per second that argv[1] threads can read from memory.

#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t kTotalBytes = std::size_t{1} << 30;  // well past any cache
constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kAheadBytes = 1024;
constexpr int kNumPasses = 20;

// One load brings in a whole line. Some CPUs need several streams to keep memory busy.
void read_lines(const char* data, std::size_t size, std::size_t num_streams) {
  const std::size_t length = size / num_streams;
  for (std::size_t offset = 0; offset < length; offset += kLineBytes) {
    for (const char* line = data + offset; line < data + size; line += length) {
      __builtin_prefetch(line + kAheadBytes);
      (void)*static_cast<const volatile char*>(line);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  using Clock = std::chrono::steady_clock;
  const int num_threads = argc > 1 ? std::max(1, std::atoi(argv[1])) : 1;
  // An odd number of lines to a stream keeps the streams in different cache sets.
  const std::size_t share =
      ((kTotalBytes / num_threads / (8 * kLineBytes) - 64) | 1) * 8 * kLineBytes;
  char* data = static_cast<char*>(std::aligned_alloc(std::size_t{2} << 20, kTotalBytes));
  if (data == nullptr) return 1;
  madvise(data, kTotalBytes, MADV_HUGEPAGE);
  std::memset(data, 1, kTotalBytes);

  std::vector<Clock::time_point> times;
  times.reserve(kNumPasses + 1);
  std::barrier between_passes(num_threads, [&]() noexcept { times.push_back(Clock::now()); });
  std::vector<std::thread> threads;
  threads.reserve(num_threads);
  for (int index = 0; index < num_threads; ++index) {
    threads.emplace_back([&, index] {
      between_passes.arrive_and_wait();
      for (int pass = 0; pass < kNumPasses; ++pass) {
        read_lines(data + index * share, share, std::size_t{1} << (pass % 4));
        between_passes.arrive_and_wait();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();

  std::chrono::duration<double> best = times.back() - times.front();
  for (int pass = 0; pass < kNumPasses; ++pass) {
    best = std::min<std::chrono::duration<double>>(best, times[pass + 1] - times[pass]);
  }
  std::printf("%.0f\n", static_cast<double>(share * num_threads) / best.count());
  std::free(data);
}
