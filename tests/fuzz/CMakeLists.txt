# The readers alone, instrumented for coverage: the rest of the engine parses no files.
file(GLOB_RECURSE reader_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/src/base/*.cpp
  ${PROJECT_SOURCE_DIR}/src/checkpoint/*.cpp
  ${PROJECT_SOURCE_DIR}/src/quant/*.cpp)
add_library(graft_fuzzed STATIC ${reader_sources})
target_compile_options(graft_fuzzed PUBLIC -fsanitize=fuzzer-no-link)
target_link_libraries(graft_fuzzed PUBLIC graft_internal Threads::Threads)

add_custom_target(fuzzers)
foreach(name IN ITEMS config formats gguf safetensors torch_file)
  add_executable(fuzz_${name} fuzz_${name}.cpp)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_${name} PRIVATE graft_fuzzed)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
