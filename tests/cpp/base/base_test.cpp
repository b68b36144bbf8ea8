#include <atomic>
#include <cmath>
#include <fstream>
#include <stdexcept>

#include "base/arena.h"
#include "base/digest.h"
#include "base/small_floats.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "graft/errors.h"
#include "support/files.h"

namespace graft::test {
namespace {

// The value of a code by the textbook formula.
double ieee_value(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits;
  const int mantissa = code & ((1 << mantissa_bits) - 1);
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
  return std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits);
}

// Checks that every finite code decodes as ieee_value() says, and that values between two codes
// round to nearest, ties to even.
template <class Code>
void check_format(float (*decode)(Code), Code (*encode)(float), int mantissa_bits, int bias,
                  int largest) {
  constexpr int kSign = 1 << (sizeof(Code) * 8 - 1);
  for (int code = 0; code <= largest; ++code) {
    const auto value = static_cast<float>(ieee_value(code, mantissa_bits, bias));
    ASSERT_EQ(decode(static_cast<Code>(code)), value);
    ASSERT_EQ(decode(static_cast<Code>(code | kSign)), -value);
    ASSERT_EQ(encode(-value), code | kSign);
    if (code == largest) break;
    const auto middle = static_cast<float>((value + ieee_value(code + 1, mantissa_bits, bias)) / 2);
    ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, INFINITY)), code + 1);
  }
  EXPECT_TRUE(std::isnan(decode(encode(NAN))));
}

TEST(SmallFloats, EveryCodeAndEveryTieFollowsTheStandard) {
  check_format(f16_to_float, float_to_f16, 10, 15, 0x7BFF);
  check_format(bf16_to_float, float_to_bf16, 7, 127, 0x7F7F);
  check_format(e4m3_to_float, float_to_e4m3, 3, 7, 0x7E);
  check_format(e5m2_to_float, float_to_e5m2, 2, 15, 0x7B);
}

TEST(SmallFloats, F16OverflowsAndFp8Saturates) {
  EXPECT_EQ(f16_to_float(float_to_f16(65520.0F)), INFINITY);
  EXPECT_EQ(e4m3_to_float(float_to_e4m3(-1e9F)), -448.0F);
  EXPECT_EQ(e5m2_to_float(float_to_e5m2(1e9F)), 57344.0F);
}

TEST(ThreadPool, RunsEachTaskOnceWithFarMoreThreadsThanCores) {
  ThreadPool pool(32);
  for (int count = 0; count < 200; ++count) {
    std::vector<int> runs(count);
    std::vector<std::atomic<int>> tasks_on_thread(pool.num_threads());
    const auto task = [&](int index, int thread) {
      EXPECT_EQ(++tasks_on_thread.at(thread), 1);
      ++runs[index];
      --tasks_on_thread[thread];
    };
    pool.run(count, task);
    pool.run_in_shares(count, task);
    ASSERT_EQ(runs, std::vector<int>(count, 2));
  }
}

TEST(ThreadPool, IdleWorkersSleepAndWakeForWork) {
  ThreadPool pool(4);
  const auto num_awake = [] {
    int count = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string line;
      std::getline(std::ifstream(task.path() / "stat"), line);
      count += static_cast<int>(line.find(") R ") != std::string::npos);
    }
    return count;
  };
  for (int tries = 0; num_awake() > 1; ++tries) {
    ASSERT_LT(tries, 10000) << "the workers keep spinning";
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // No task can end until all four have begun.
  std::atomic<int> num_begun = 0;
  pool.run(4, [&](int, int) {
    ++num_begun;
    while (num_begun < 4) std::this_thread::yield();
  });
  EXPECT_EQ(num_begun, 4);
}

TEST(ThreadPool, RethrowsTheFirstTasksErrorAndLivesOn) {
  ThreadPool pool(3);
  const auto fail_from_five = [](int index, int) {
    if (index >= 5) throw std::runtime_error("task " + std::to_string(index) + ".");
  };
  for (int round = 0; round < 50; ++round) {
    EXPECT_THAT([&] { pool.run(40, fail_from_five); }, throws_with<std::runtime_error>("task 5."));
    EXPECT_NO_THROW(pool.run(5, fail_from_five));
  }
}

TEST(Arena, AScopeGivesItsMemoryBack) {
  Arena arena;
  const std::byte* kept = arena.allocate_bytes(10);
  const std::byte* temporary = nullptr;
  {
    const Arena::Scope scope(arena);
    temporary = arena.allocate_bytes(100);
    EXPECT_EQ(temporary, kept + 64);
  }
  EXPECT_EQ(arena.allocate_bytes(1), temporary);
}

TEST(Digest, DependsOnEveryPartAndOnWhereItEnds) {
  const Digest start = Digest::random();
  EXPECT_EQ(start.with_text("ab"), start.with_text("ab"));
  EXPECT_NE(start.with_text("ab").with_text("c"), start.with_text("a").with_text("bc"));
  EXPECT_NE(start.with_text(""), start);
  EXPECT_NE(start.with_text("ab"), Digest::random().with_text("ab"));
}

TEST(Text, WhatAFileSaysStaysOnOneValidLine) {
  EXPECT_EQ(printable("a\nb\x1b\xff"), R"(a\nb\x1b\xff)");
  EXPECT_EQ(printable("한글 \"x\""), "한글 \"x\"");
  EXPECT_LT(printable(std::string(100000, 'x')).size(), 300);
}

}  // namespace
}  // namespace graft::test
