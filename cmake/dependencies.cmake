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

find_path(PCRE2_INCLUDE_DIR pcre2.h)
find_library(PCRE2_LIBRARY pcre2-8)
add_library(graft_pcre2 INTERFACE)
if(PCRE2_INCLUDE_DIR AND PCRE2_LIBRARY)
  target_include_directories(graft_pcre2 SYSTEM INTERFACE ${PCRE2_INCLUDE_DIR})
  set(GRAFT_PCRE2 ${PCRE2_LIBRARY})
else()
  FetchContent_Declare(pcre2
    GIT_REPOSITORY https://github.com/PCRE2Project/pcre2.git GIT_TAG pcre2-10.44 GIT_SHALLOW ON)
  set(PCRE2_BUILD_PCRE2GREP OFF CACHE BOOL "")
  set(PCRE2_BUILD_TESTS OFF CACHE BOOL "")
  set(PCRE2_STATIC_PIC ON CACHE BOOL "")
  FetchContent_MakeAvailable(pcre2)
  target_include_directories(graft_pcre2 SYSTEM INTERFACE ${pcre2_BINARY_DIR})
  # An installed graft must link it too, so it is installed with graft.
  set(GRAFT_PCRE2 pcre2-8-static)
  set_target_properties(pcre2-8-static PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "")
  install(TARGETS pcre2-8-static EXPORT graft-targets ARCHIVE COMPONENT library)
endif()
target_link_libraries(graft_pcre2 INTERFACE ${GRAFT_PCRE2})
