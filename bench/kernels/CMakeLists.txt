find_package(benchmark REQUIRED)

add_executable(graft_kernel_bench kernel_bench.cpp)
target_include_directories(graft_kernel_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
target_link_libraries(graft_kernel_bench PRIVATE graft graft_internal benchmark::benchmark_main)
