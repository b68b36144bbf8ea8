#include "base/buffer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <vector>

namespace graft::test {
namespace {

// Qwen3.5-397B's expert matrices in 4 bits. They are never touched, so they cost no memory.
TEST(Buffer, MoreLargeBuffersFitThanAProcessMayHaveMappings) {
#if defined(__SANITIZE_THREAD__) || !defined(__x86_64__)
  GTEST_SKIP() << "ThreadSanitizer and qemu keep memory of their own for each mapping";
#endif
  std::vector<Buffer> matrices(60 * 512 * 3);
  for (Buffer& matrix : matrices) matrix = Buffer(1024 * 4096 / 2 + 80'000, Buffer::Pages::kHuge);
  std::ifstream mappings("/proc/self/maps");
  EXPECT_LT(std::count(std::istreambuf_iterator<char>(mappings), {}, '\n'), 30'000);
}

}  // namespace
}  // namespace graft::test
