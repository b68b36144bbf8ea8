#include <cstdlib>
#include <nlohmann/json.hpp>
#include <thread>

#include "counters.h"
#include "tests/gpu.h"

namespace graft::sim {
namespace {

using testing::HasSubstr;

constexpr size_t kMiB = 1 << 20;
constexpr Shape kOneThread{.threads = 1};

CUfunction scale_and_add() { return load_kernel(fatbin("planted"), "scale_and_add"); }

int read_int(CUdeviceptr address) { return download<int>(address, 1)[0]; }

int* pinned_int(int value) {
  void* pointer = nullptr;
  check(cuMemHostAlloc(&pointer, sizeof value, 0));
  return new (pointer) int(value);
}

CUstream new_stream() {
  CUstream stream = nullptr;
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

CUevent record_event(CUstream stream) {
  CUevent event = nullptr;
  check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  check(cuEventRecord(event, stream));
  return event;
}

CUmemoryPool new_pool() {
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemoryPool pool = nullptr;
  check(cuMemPoolCreate(&pool, &properties));
  return pool;
}

size_t free_bytes() {
  size_t available = 0;
  size_t total = 0;
  check(cuMemGetInfo(&available, &total));
  return available;
}

TEST(Streams, RunWorkOnlyWhenItIsAwaited) {
  const Gpu gpu;
  const CUdeviceptr value = upload(std::vector{5});
  int* result = pinned_int(0);
  check(launch(scale_and_add(), kOneThread, value, 2, 1));
  check(cuMemcpyDtoHAsync(result, value, sizeof(int), nullptr));
  CUevent event = record_event(nullptr);
  check(launch(scale_and_add(), kOneThread, value, 0, 0));
  check(cuMemcpyDtoHAsync(result, value, sizeof(int), nullptr));
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(*result, 0);
  check(cuEventSynchronize(event));
  EXPECT_EQ(*result, 11);
}

TEST(Streams, AreOrderedOnlyByEvents) {
  const Gpu gpu;
  const CUdeviceptr value = upload(std::vector{0});
  CUstream other = new_stream();
  check(cuMemsetD8Async(value, 7, 1, other));
  EXPECT_EQ(read_int(value), 0);
  check(cuStreamWaitEvent(nullptr, record_event(other), 0));
  EXPECT_EQ(read_int(value), 7);
}

TEST(Streams, PageableMemoryMayBeReusedAtOnceButPinnedMayNot) {
  const Gpu gpu;
  const CUdeviceptr value = allocate(sizeof(int));
  int pageable = 1;
  check(cuMemcpyHtoDAsync(value, &pageable, sizeof(int), nullptr));
  pageable = 2;
  check(cuMemcpyDtoHAsync(&pageable, value, sizeof(int), nullptr));
  EXPECT_EQ(pageable, 1);

  int* pinned = pinned_int(3);
  check(cuMemcpyHtoDAsync(value, pinned, sizeof(int), nullptr));
  EXPECT_EQ(read_int(value), 3);
  check(cuMemcpyHtoDAsync(value, pinned, sizeof(int), nullptr));
  *pinned = 4;
  EXPECT_EQ(cuStreamSynchronize(nullptr), CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_THAT(graft_sim_last_fault(), HasSubstr("changed pinned memory"));
}

TEST(Streams, TakeUploadsFromOtherThreadsDuringLaunches) {
  const Gpu gpu;
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int index = 0; index < 3; ++index) {
    threads.emplace_back([&gpu, index] {
      CUdeviceptr address = 0;
      EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_INVALID_CONTEXT);
      check(cuCtxPushCurrent(gpu.context()));
      CUstream stream = new_stream();
      for (int value = index; value < 600; value += 3) {
        int copy = -1;
        address = allocate(sizeof(int));
        check(cuMemcpyHtoDAsync(address, &value, sizeof(int), stream));
        check(cuMemcpyDtoHAsync(&copy, address, sizeof(int), stream));
        check(cuMemFree(address));
        EXPECT_EQ(copy, value);
      }
    });
  }
  const CUdeviceptr total = upload(std::vector{0});
  CUfunction kernel = scale_and_add();
  for (int step = 0; step < 500; ++step) check(run(kernel, kOneThread, total, 1, 1));
  EXPECT_EQ(read_int(total), 500);
}

TEST(Memory, IsFreedInStreamOrderAndAFaultSticks) {
  const Gpu gpu;
  CUfunction kernel = scale_and_add();
  CUdeviceptr value = 0;
  check(cuMemAllocFromPoolAsync(&value, sizeof(int), new_pool(), nullptr));
  check(launch(kernel, kOneThread, value, 0, 0));
  check(cuMemFreeAsync(value, nullptr));
  EXPECT_EQ(cuMemFreeAsync(value, nullptr), CUDA_ERROR_INVALID_VALUE);
  check(cuStreamSynchronize(nullptr));

  EXPECT_EQ(run(kernel, kOneThread, value, 0, 0), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THAT(graft_sim_last_fault(), HasSubstr("has been freed"));
  EXPECT_EQ(cuMemAlloc(&value, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST(Memory, OfHostAndDeviceCannotBeMixedUp) {
  const Gpu gpu;
  EXPECT_DEATH(*reinterpret_cast<volatile int*>(allocate(4)) = 1, "");
  int on_host = 0;
  EXPECT_EQ(cuMemcpyHtoD(allocate(2), &on_host, 4), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(run(scale_and_add(), kOneThread, &on_host, 0, 0), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THAT(graft_sim_last_fault(), HasSubstr("not in device memory"));
}

TEST(Memory, RunsOutAndPoolsKeepUpToTheirThreshold) {
  const Gpu gpu({std::pair{"GRAFT_SIM_MEMORY_MB", "64"}});
  CUmemoryPool pool = new_pool();
  cuuint64_t threshold = 8 * kMiB;
  check(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  CUdeviceptr first = 0;
  CUdeviceptr second = 0;
  check(cuMemAllocFromPoolAsync(&first, 40 * kMiB, pool, nullptr));
  EXPECT_EQ(cuMemAllocFromPoolAsync(&second, 40 * kMiB, pool, nullptr), CUDA_ERROR_OUT_OF_MEMORY);
  check(cuMemFreeAsync(first, nullptr));
  EXPECT_EQ(free_bytes(), 24 * kMiB);
  check(cuStreamSynchronize(nullptr));
  EXPECT_EQ(free_bytes(), 56 * kMiB);
}

TEST(Launches, KeepToTheCardsSharedMemory) {
  for (const auto& [card, limit_kib] : {std::pair{"a10", 99U}, std::pair{"h100", 227U}}) {
    const Gpu gpu({std::pair{"GRAFT_SIM_CARD", card}});
    // This kernel has 4 KiB of static shared memory.
    CUfunction kernel = load_kernel(fatbin("planted"), "strided");
    const auto run_with = [&](unsigned size_bytes) {
      return run(kernel, {.shared_bytes = size_bytes}, allocate(128), allocate(128), 1);
    };
    EXPECT_EQ(run_with(44 << 10), CUDA_SUCCESS);
    EXPECT_EQ(run_with((44 << 10) + 1), CUDA_ERROR_INVALID_VALUE);
    const int most = static_cast<int>(limit_kib - 4) << 10;
    const auto attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    EXPECT_EQ(cuFuncSetAttribute(kernel, attribute, most + 1), CUDA_ERROR_INVALID_VALUE);
    check(cuFuncSetAttribute(kernel, attribute, most));
    EXPECT_EQ(run_with(most), CUDA_SUCCESS);
  }
}

TEST(Launches, CheckTheirShapeAndTheSizeOfTheirArguments) {
  const Gpu gpu;
  CUfunction kernel = scale_and_add();
  struct {
    CUdeviceptr value;
    int factor;
    int term;
  } arguments{upload(std::vector{5}), 2, 1};
  for (const Shape shape : {Shape{.blocks = 0}, Shape{.threads = 1025}, Shape{.blocks_y = 65536}}) {
    EXPECT_EQ(launch(kernel, shape, arguments.value, 0, 0), CUDA_ERROR_INVALID_VALUE);
  }
  size_t size_bytes = sizeof arguments;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &arguments, CU_LAUNCH_PARAM_BUFFER_SIZE,
                   &size_bytes, CU_LAUNCH_PARAM_END};
  check(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
  EXPECT_EQ(read_int(arguments.value), 11);
  size_bytes -= 4;
  EXPECT_EQ(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra),
            CUDA_ERROR_INVALID_VALUE);
}

TEST(Graphs, KeepTheArgumentsAndOrderOfTheirCapture) {
  const Gpu gpu;
  const CUdeviceptr value = upload(std::vector{0});
  CUfunction kernel = scale_and_add();
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  check(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_RELAXED));
  for (const int term : {1, 2}) check(launch(kernel, {.threads = 1}, value, 10, term));
  check(cuStreamEndCapture(nullptr, &graph));
  check(cuGraphInstantiateWithFlags(&executable, graph, 0));
  check(cuGraphDestroy(graph));
  for (int replay = 0; replay < 2; ++replay) check(cuGraphLaunch(executable, nullptr));
  check(cuGraphExecDestroy(executable));
  EXPECT_EQ(read_int(value), 1212);

  const auto counters = nlohmann::json::parse(graft_sim_report());
  EXPECT_EQ(counters["launches"], 0);
  EXPECT_EQ(counters["graph_launches"], 2);
  EXPECT_EQ(counters["graph_kernels"], 4);
  EXPECT_EQ(counters["host_syncs"], 2);
}

TEST(Modules, NeedACardAndADriverThatSuitThem) {
  const auto load = [](const char* setting, const char* value, const char* name) {
    const Gpu gpu({std::pair{setting, value}});
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    const CUresult result = cuModuleLoadData(&module, fatbin(name).data());
    return result != CUDA_SUCCESS ? result : cuModuleGetFunction(&kernel, module, "product");
  };
  EXPECT_EQ(load("GRAFT_SIM_CARD", "h100", "planted_sm90a"), CUDA_SUCCESS);
  EXPECT_EQ(load("GRAFT_SIM_CARD", "b200", "planted_sm90a"), CUDA_ERROR_NO_BINARY_FOR_GPU);
  EXPECT_EQ(load("GRAFT_SIM_CARD", "b200", "planted"), CUDA_ERROR_NOT_FOUND);
  EXPECT_EQ(load("GRAFT_SIM_CARD", "sm_75", "planted"), CUDA_ERROR_NO_BINARY_FOR_GPU);
  EXPECT_EQ(load("GRAFT_SIM_DRIVER_VERSION", "11080", "planted"),
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
}

TEST(Settings, ChooseTheVisibleDevices) {
  const Gpu gpu({{"GRAFT_SIM_DEVICES", "4"}, {"CUDA_VISIBLE_DEVICES", "3,1,7,0"}});
  int num_devices = 0;
  check(cuDeviceGetCount(&num_devices));
  EXPECT_EQ(num_devices, 2);
}

TEST(Settings, RefuseAnUnknownCard) {
  setenv("GRAFT_SIM_CARD", "h1000", 1);
  EXPECT_EQ(cuInit(0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_THAT(graft_sim_last_fault(), HasSubstr("h100 (sm_90)"));
  unsetenv("GRAFT_SIM_CARD");
}

TEST(Settings, InjectFaults) {
  {
    const Gpu gpu({{"GRAFT_SIM_FAIL_LAUNCH", "2"}, {"GRAFT_SIM_FAIL_ALLOCATION", "1"}});
    CUdeviceptr value = 0;
    EXPECT_EQ(cuMemAlloc(&value, 4), CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_EQ(run(scale_and_add(), kOneThread, allocate(4), 0, 0), CUDA_SUCCESS);
    EXPECT_EQ(run(scale_and_add(), kOneThread, allocate(4), 0, 0), CUDA_ERROR_ILLEGAL_ADDRESS);
  }
  const Gpu gpu({std::pair{"GRAFT_SIM_HANG_LAUNCH", "1"}});
  check(launch(scale_and_add(), kOneThread, allocate(4), 0, 0));
  CUevent event = record_event(nullptr);
  for (int poll = 0; poll < 3; ++poll) EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
}

}  // namespace
}  // namespace graft::sim
