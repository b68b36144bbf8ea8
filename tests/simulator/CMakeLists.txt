# A stand-in for libcuda.so.1 that interprets PTX. README.md describes it.
#
# It stands in for a driver, so in every build type it is optimized and has no sanitizer. The time
# goes into the interpreter's loops over lanes. The rest is built for a quick compilation.
file(GLOB interpreter_sources CONFIGURE_DEPENDS instructions/*.cpp machine/*.cpp ptx/parser.cpp)
file(GLOB other_sources CONFIGURE_DEPENDS *.cpp driver/*.cpp ptx/*.cpp)
list(REMOVE_ITEM other_sources ${interpreter_sources})
add_library(graft_simulator_interpreter OBJECT ${interpreter_sources})
add_library(graft_simulator SHARED ${other_sources} $<TARGET_OBJECTS:graft_simulator_interpreter>)
target_compile_options(graft_simulator_interpreter PRIVATE -O3)
target_compile_options(graft_simulator PRIVATE -O1)
set_target_properties(graft_simulator_interpreter PROPERTIES UNITY_BUILD OFF)
set_target_properties(graft_simulator PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
foreach(target graft_simulator graft_simulator_interpreter)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE .)
  target_include_directories(${target} SYSTEM PRIVATE ${GRAFT_CUDA_INCLUDE_DIR})
  # Instructions read one register as several types, and comparisons of floats must vectorize.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
    -Wno-psabi -fno-sanitize=all -fno-strict-aliasing -fno-trapping-math)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_compile_options(${target} PRIVATE -mavx2 -mfma -mf16c -mbmi)
  endif()
endforeach()

# The simulator's own tests. Their kernels are only interpreted, so they need no machine code.
set(GRAFT_CUDA_ARCHITECTURES "")
file(GLOB kernel_sources CONFIGURE_DEPENDS tests/*.cu)
file(GLOB test_sources CONFIGURE_DEPENDS tests/*.cpp)
foreach(source ${kernel_sources})
  get_filename_component(name ${source} NAME_WE)
  graft_add_fatbin(${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin ${source})
  list(APPEND test_sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
endforeach()
find_package(GTest REQUIRED)
add_executable(graft_simulator_tests ${test_sources})
set_target_properties(graft_simulator_tests PROPERTIES UNITY_BUILD ON)
target_include_directories(graft_simulator_tests PRIVATE .)
target_include_directories(graft_simulator_tests SYSTEM PRIVATE ${GRAFT_CUDA_INCLUDE_DIR})
target_compile_definitions(graft_simulator_tests PRIVATE
  GRAFT_TEST_FATBINS="${CMAKE_CURRENT_BINARY_DIR}"
  GRAFT_WITNESSES="${CMAKE_CURRENT_SOURCE_DIR}/witnesses")
target_compile_options(graft_simulator_tests PRIVATE -O0 -Wno-psabi)
target_link_libraries(graft_simulator_tests PRIVATE graft_simulator graft_internal GTest::gmock_main)
add_test(NAME simulator COMMAND graft_simulator_tests --gtest_brief=1)
set_tests_properties(simulator PROPERTIES LABELS cuda TIMEOUT 300)
