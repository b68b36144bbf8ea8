file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER test_sources EXCLUDE REGEX "/support/tile_model.cpp")
if(CMAKE_CROSSCOMPILING)
  # What depends on the CPU: the kernels, threads and pages, and whole models.
  list(FILTER test_sources INCLUDE REGEX "/tests/cpp/(backend|base|models|support)/")
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
  find_package(rapidcheck REQUIRED)
endif()
if(GRAFT_SANITIZE STREQUAL "thread")
  # The other tests start no threads that these do not, and compiling them is most of the job.
  list(FILTER test_sources INCLUDE REGEX "/tests/cpp/(base|engine|replicas|support)/")
  # Nor do the sweeps over families and the reference, which would be most of its running time.
  set(test_filter --gtest_filter=-Of/FamilyInvariance.*:Of/OverlappedAnswers.*:On/*/reference)
endif()
add_executable(graft_tests ${test_sources})
target_include_directories(graft_tests PRIVATE .)
set_target_properties(graft_tests PROPERTIES UNITY_BUILD ${GRAFT_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source ${test_sources})
  string(REGEX REPLACE ".*/tests/cpp/([^/]+)/.*" "\\1" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_compile_definitions(graft_tests PRIVATE GRAFT_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
# The time goes into the library; optimizing the tests themselves only slows the build.
target_compile_options(graft_tests PRIVATE -O0)
target_precompile_headers(graft_tests PRIVATE <gmock/gmock.h> <fmt/format.h> <filesystem> <random>)
target_link_libraries(graft_tests PRIVATE graft graft_internal GTest::gmock_main
  $<TARGET_NAME_IF_EXISTS:rapidcheck>)

get_property(kernel_objects GLOBAL PROPERTY GRAFT_KERNEL_OBJECTS)
file(STRINGS /proc/cpuinfo with_fma REGEX " (fma|asimd) " LIMIT_COUNT 1)
if(GRAFT_SANITIZE OR CMAKE_CROSSCOMPILING OR NOT with_fma)
  target_compile_definitions(graft_tests PRIVATE GRAFT_NO_STAND_IN)
else()
  # Kernel sets in plain C++, which follow the paths of AVX-512 and of AMX on any CPU.
  add_library(graft_stand_ins STATIC support/tile_model.cpp)
  target_include_directories(graft_stand_ins PRIVATE .)
  target_compile_options(graft_stand_ins PRIVATE -O2)
  graft_add_kernels(graft_stand_ins wide support/simd_wide.h -Wno-psabi -O1)
  graft_add_kernels(graft_stand_ins wide_amx support/simd_wide_amx.h -Wno-psabi -O1
    BASE wide OWN matrix/int8_matmul matrix/block_matmul matrix/float_matmul)
  target_include_directories(graft_kernels_wide PRIVATE .)
  target_include_directories(graft_kernels_wide_amx PRIVATE .)
  target_link_libraries(graft_tests PRIVATE graft_stand_ins)
endif()

add_test(NAME kernels_keep_to_their_sets COMMAND_EXPAND_LISTS COMMAND bash
  ${CMAKE_CURRENT_SOURCE_DIR}/check_kernel_objects.sh ${CMAKE_NM} ${CMAKE_OBJDUMP} ${kernel_objects})

if(CMAKE_CROSSCOMPILING)
  # Tests the kernels and two models on an emulated CPU, whose best set must be `set`.
  function(graft_test_on cpu page_bytes set other_sets)
    add_test(NAME kernels_on_${cpu}
      COMMAND graft_tests --gtest_brief=1 --gtest_filter=-${other_sets}:Fixture/*:SameBits.*)
    add_test(NAME models_on_${cpu}
      COMMAND graft_tests --gtest_brief=1 --gtest_filter=Fixture/*/llama_awq:*/qwen3_5_moe_gptq)
    set_tests_properties(kernels_on_${cpu} models_on_${cpu} PROPERTIES TIMEOUT 1200
      ENVIRONMENT "QEMU_CPU=${cpu};QEMU_PAGESIZE=${page_bytes};GRAFT_EMULATED_SET=${set}")
  endfunction()
  graft_test_on(max 4096 neon_i8mm On/*/portable:On/*/neon_dotprod)
  graft_test_on(neoverse-n1 65536 neon_dotprod On/*/portable)
  graft_test_on(cortex-a72 16384 portable On/*/neon_dotprod)
  return()
endif()

# The tests are of the CPU even on a machine with a GPU, unless GRAFT_DEVICE is set.
set(on_the_cpu sh -c [[GRAFT_DEVICE=${GRAFT_DEVICE:-cpu} exec "$@"]] sh)

# One process for each test would spend its time starting, so ctest runs a few shards.
set(num_shards 4)
foreach(shard RANGE 1 ${num_shards})
  add_test(NAME unit_${shard}
    COMMAND ${on_the_cpu} $<TARGET_FILE:graft_tests> --gtest_brief=1 ${test_filter})
  math(EXPR index "${shard} - 1")
  set_tests_properties(unit_${shard} PROPERTIES LABELS unit TIMEOUT 1200
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${num_shards};GTEST_SHARD_INDEX=${index}")
endforeach()

add_test(NAME installed_package_builds_the_example
  COMMAND ${on_the_cpu} bash ${PROJECT_SOURCE_DIR}/tests/package/check_cmake.sh ${PROJECT_BINARY_DIR})
