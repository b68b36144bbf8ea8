find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(graft_tests ${test_sources})
target_include_directories(graft_tests PRIVATE .)
target_compile_definitions(graft_tests PRIVATE GRAFT_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
# The time goes into the library; optimizing the tests themselves only slows the build.
target_compile_options(graft_tests PRIVATE -O0)
target_precompile_headers(graft_tests PRIVATE <gmock/gmock.h> <gtest/gtest.h> <fmt/format.h> <filesystem>)
target_link_libraries(graft_tests PRIVATE graft graft_internal GTest::gmock_main rapidcheck)
add_test(NAME graft_tests COMMAND graft_tests --gtest_brief=1)
