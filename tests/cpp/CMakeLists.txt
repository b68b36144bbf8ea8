find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
if(GRAFT_SANITIZE STREQUAL "thread")
  # The other tests start no threads that these do not, and compiling them is most of the job.
  list(FILTER test_sources INCLUDE REGEX "/tests/cpp/(base|engine|support)/")
  # Nor do the sweeps over families and slow backends, which would be most of its running time.
  set(test_filter --gtest_filter=-Of/FamilyInvariance.*:On/*/reference:On/*/portable)
endif()
add_executable(graft_tests ${test_sources})
target_include_directories(graft_tests PRIVATE .)
set_target_properties(graft_tests PROPERTIES UNITY_BUILD ${GRAFT_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source ${test_sources})
  get_filename_component(folder ${source} DIRECTORY)
  get_filename_component(folder ${folder} NAME)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_compile_definitions(graft_tests PRIVATE GRAFT_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
# The time goes into the library; optimizing the tests themselves only slows the build.
target_compile_options(graft_tests PRIVATE -O0)
target_precompile_headers(graft_tests PRIVATE <gmock/gmock.h> <fmt/format.h> <filesystem> <random>)
target_link_libraries(graft_tests PRIVATE graft graft_internal GTest::gmock_main rapidcheck)

get_property(kernel_objects GLOBAL PROPERTY GRAFT_KERNEL_OBJECTS)
if(NOT GRAFT_SANITIZE STREQUAL "thread")
  graft_add_kernels(graft_tests wide support/simd_wide.h -Wno-psabi -O1 -fno-sanitize=all)
  target_include_directories(graft_kernels_wide PRIVATE .)
endif()

# One process for each test would spend its time starting, so ctest runs a few shards.
set(num_shards 4)
foreach(shard RANGE 1 ${num_shards})
  add_test(NAME unit_${shard} COMMAND graft_tests --gtest_brief=1 ${test_filter})
  math(EXPR index "${shard} - 1")
  set_tests_properties(unit_${shard} PROPERTIES LABELS unit TIMEOUT 1200
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${num_shards};GTEST_SHARD_INDEX=${index}")
endforeach()

add_test(NAME kernels_share_no_code COMMAND_EXPAND_LISTS
  COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check_kernel_symbols.sh ${kernel_objects})
add_test(NAME installed_package_builds_the_example
  COMMAND bash ${PROJECT_SOURCE_DIR}/tests/package/check_cmake.sh ${PROJECT_BINARY_DIR})
