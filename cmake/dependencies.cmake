# Each library comes from the system if it is installed, and from its repository otherwise.
include(FetchContent)

find_package(Threads REQUIRED)

FetchContent_Declare(fmt
  GIT_REPOSITORY https://github.com/fmtlib/fmt.git GIT_TAG 11.2.0 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 9)
FetchContent_Declare(nlohmann_json
  GIT_REPOSITORY https://github.com/nlohmann/json.git GIT_TAG v3.12.0 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 3.10)
set(FMT_INSTALL ON)  # a fetched fmt is installed with the library that links it
FetchContent_MakeAvailable(fmt nlohmann_json)
if(GRAFT_LINK_FMT)
  set(GRAFT_FMT fmt::fmt)
else()
  set(GRAFT_FMT fmt::fmt-header-only)
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  FetchContent_Declare(xxhash
    GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git GIT_TAG v0.8.3 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(xxhash)
  set(XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR})
endif()
add_library(graft_xxhash INTERFACE)
target_include_directories(graft_xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(graft_xxhash INTERFACE XXH_INLINE_ALL)
