#include "base/process_limits.h"

#include <fmt/format.h>

#include <numeric>

#include "support/files.h"

namespace graft::test {
namespace {

constexpr std::size_t kGiB = std::size_t{1} << 30;

// A host with 64 CPUs and 512 GiB.
class ProcessLimitsTest : public ::testing::Test {
 protected:
  ProcessLimitsTest() {
    root_.write("proc/meminfo",
                "MemTotal: 536870912 kB\nMemFree: 1 kB\nMemAvailable: 524288000 kB\n");
    std::iota(cpus_.begin(), cpus_.end(), 0);
  }

  void use_version_2(const std::string& cgroup) {
    root_.write("proc/self/mountinfo",
                "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    root_.write("proc/self/cgroup", "0::" + cgroup + "\n");
  }

  ProcessLimits probe() { return probe_process_limits(root_.path(), cpus_); }

  TempFolder root_;
  std::vector<int> cpus_ = std::vector<int>(64);
};

TEST_F(ProcessLimitsTest, WithNoLimitsTheHostIsAvailable) {
  use_version_2("/");
  root_.write("sys/fs/cgroup/cpu.max", "max 100000\n");
  root_.write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(probe().num_compute_threads(), 64);
  EXPECT_EQ(probe().memory_available_bytes, 500 * kGiB);
}

TEST_F(ProcessLimitsTest, TheTighterUlimitCountsLessWhatIsInUse) {
  root_.write("proc/self/status", "VmSize:\t 1048576 kB\nVmData:\t 1024 kB\n");
  root_.write("proc/self/limits",
              "Max data size     unlimited    unlimited  bytes\n"
              "Max address space 4294967296   unlimited  bytes\n");
  EXPECT_EQ(probe().memory_available_bytes, 3 * kGiB);
}

TEST_F(ProcessLimitsTest, AQuotaOfTwoAndAHalfCpusGivesTwoThreads) {
  use_version_2("/");
  root_.write("sys/fs/cgroup/cpu.max", "250000 100000\n");
  EXPECT_EQ(probe().num_compute_threads(), 2);
  EXPECT_THAT(probe().describe(), ::testing::HasSubstr("2.5 CPUs"));
  root_.write("sys/fs/cgroup/cpu.max", "10000 100000\n");
  EXPECT_EQ(probe().num_compute_threads(), 1);
}

TEST_F(ProcessLimitsTest, TheTightestOfACgroupAndItsParentsCounts) {
  use_version_2("/pod/app");
  root_.write("sys/fs/cgroup/pod/cpu.max", "300000 100000\n");
  root_.write("sys/fs/cgroup/pod/app/cpu.max", "800000 100000\n");
  root_.write("sys/fs/cgroup/pod/memory.max", fmt::format("{}\n", 4 * kGiB));
  root_.write("sys/fs/cgroup/pod/memory.stat", fmt::format("anon {}\nfile {}\n", kGiB, 2 * kGiB));
  root_.write("sys/fs/cgroup/pod/app/memory.max", fmt::format("{}\n", 8 * kGiB));
  root_.write("sys/fs/cgroup/other/memory.max", "1\n");
  EXPECT_EQ(probe().num_compute_threads(), 3);
  EXPECT_EQ(probe().memory_limit_bytes, 4 * kGiB);
  EXPECT_EQ(probe().memory_available_bytes, 3 * kGiB);
}

TEST_F(ProcessLimitsTest, ReadsVersion1AsAContainerMountsIt) {
  root_.write("proc/self/mountinfo",
              "1 0 0:1 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
              "2 0 0:2 / /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  root_.write("proc/self/cgroup", "5:cpuset:/x\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n");
  root_.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "450000\n");
  root_.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root_.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  root_.write("sys/fs/cgroup/memory/docker/a/memory.limit_in_bytes", fmt::format("{}\n", 4 * kGiB));
  EXPECT_EQ(probe().num_compute_threads(), 4);
  EXPECT_EQ(probe().memory_available_bytes, 4 * kGiB);
  root_.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(probe().num_compute_threads(), 64);
}

TEST_F(ProcessLimitsTest, CountsTheCoresOfTheAffinityMaskNotTheirHyperthreads) {
  cpus_ = {0, 1, 32, 33, 34};
  for (const int cpu : cpus_) {
    root_.write(fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu),
                fmt::format("{},{}\n", cpu % 32, cpu % 32 + 32));
  }
  EXPECT_EQ(probe().num_compute_threads(), 3);
}

}  // namespace
}  // namespace graft::test
