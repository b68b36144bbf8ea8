cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(graft VERSION ${version} LANGUAGES CXX)

option(GRAFT_BUILD_PYTHON "Build the Python module" OFF)
option(GRAFT_BUILD_TESTS "Build the C++ tests" OFF)
option(GRAFT_BUILD_BENCHMARKS "Build the kernel benchmarks" OFF)
option(GRAFT_BUILD_FUZZERS "Build the libFuzzer targets (needs Clang)" OFF)
option(GRAFT_MPI "Build tensor parallelism, if Open MPI, hwloc and cereal are installed" ON)
option(GRAFT_LINK_FMT "Link fmt; its headers alone need no library, but compile far slower" ON)
option(GRAFT_UNITY "Compile each folder as one unit: faster from scratch, slower after an edit" ON)
set(GRAFT_KERNELS all CACHE STRING "The instruction sets to build beside portable: all, or a list")
set(GRAFT_SANITIZE "" CACHE STRING "The value of -fsanitize, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Build types that keep assertions and compile quickly, for the sanitizers and for an emulator.
set(CMAKE_CXX_FLAGS_SANITIZE "-g1 -D_GLIBCXX_ASSERTIONS")
set(CMAKE_CXX_FLAGS_EMULATE "")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A compiler that fused multiplies and adds on its own could round the same sum differently in two
# instantiations of a kernel.
add_compile_options(-ffp-contract=off -fno-math-errno)
if(GRAFT_SANITIZE)
  add_compile_options(-fsanitize=${GRAFT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${GRAFT_SANITIZE})
endif()

include(cmake/dependencies.cmake)

# What everything that sees graft's private headers is compiled with.
add_library(graft_internal INTERFACE)
target_include_directories(graft_internal INTERFACE include src)
target_compile_options(graft_internal INTERFACE -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
target_link_libraries(graft_internal INTERFACE ${GRAFT_FMT} nlohmann_json::nlohmann_json graft_xxhash)

add_library(graft STATIC src/api/engine.cpp)
add_library(graft::graft ALIAS graft)
target_compile_features(graft PUBLIC cxx_std_20)
target_include_directories(graft PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(graft PRIVATE $<BUILD_INTERFACE:graft_internal> Threads::Threads)
if(GRAFT_LINK_FMT)
  target_link_libraries(graft PRIVATE fmt::fmt)
endif()

# Nearly all of a file's compile time goes into the standard library, so a folder is one unit.
function(graft_add_folder name)
  add_library(graft_${name} OBJECT ${ARGN})
  target_link_libraries(graft_${name} PRIVATE graft_internal)
  set_target_properties(graft_${name} PROPERTIES UNITY_BUILD ${GRAFT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_sources(graft PRIVATE $<TARGET_OBJECTS:graft_${name}>)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src src/*)
list(REMOVE_ITEM folders api python ranks)
foreach(folder ${folders})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/src/backend/cpu/kernels/[^/]*$")
  graft_add_folder(${folder} ${sources})
endforeach()
if(CMAKE_BUILD_TYPE MATCHES "^(Sanitize|Emulate)$")
  # Optimizing pays for its time only where the tests spend theirs.
  target_compile_options(graft_backend PRIVATE -O1)
  set_source_files_properties(src/base/dtype.cpp src/quant/canonical.cpp PROPERTIES COMPILE_OPTIONS -O1)
endif()

include(cmake/kernels.cmake)
include(cmake/install.cmake)
include(cmake/ranks.cmake)

if(GRAFT_BUILD_PYTHON)
  add_subdirectory(src/python)
endif()
if(GRAFT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(GRAFT_BUILD_BENCHMARKS)
  add_subdirectory(bench/kernels)
endif()
if(GRAFT_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
