set(kernels_dir ${PROJECT_SOURCE_DIR}/src/backend/cpu/kernels)
file(GLOB GRAFT_KERNEL_SOURCES CONFIGURE_DEPENDS ${kernels_dir}/*.cpp)
list(REMOVE_ITEM GRAFT_KERNEL_SOURCES ${kernels_dir}/borrowed.cpp)

# Compiles the kernels into `owner`, in the namespace `isa`, over a vector layer and with the
# compiler flags that follow it. With BASE, the set adds one dot product to that set: of the large
# kernels it compiles only OWN, and borrows the others.
function(graft_add_kernels owner isa simd_header)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "BASE" "OWN")
  set(target graft_kernels_${isa})
  set(sources ${GRAFT_KERNEL_SOURCES})
  if(arg_BASE)
    list(FILTER sources EXCLUDE REGEX "/((whole_)?attention|block_decoding|(int8|block|float)_matmul)\\.cpp$")
    foreach(kernel ${arg_OWN} borrowed)
      list(APPEND sources ${kernels_dir}/${kernel}.cpp)
    endforeach()
  endif()
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PRIVATE graft_internal)
  target_compile_definitions(${target} PRIVATE GRAFT_ISA=${isa} GRAFT_SIMD_HEADER="${simd_header}")
  set_target_properties(${target} PROPERTIES GRAFT_BASE_ISA "${arg_BASE}")
  target_compile_options(${target} PRIVATE ${arg_UNPARSED_ARGUMENTS})
  # Kernels are single-threaded and wholly unrolled: only the check of addresses is worth its time.
  if(GRAFT_SANITIZE)
    target_compile_options(${target} PRIVATE -O1 -fno-sanitize=undefined,thread)
  endif()
  target_sources(${owner} PRIVATE $<TARGET_OBJECTS:${target}>)
  set_property(GLOBAL APPEND PROPERTY GRAFT_KERNEL_OBJECTS $<TARGET_OBJECTS:${target}>)
endfunction()
set_source_files_properties(${kernels_dir}/borrowed.cpp PROPERTIES
  COMPILE_DEFINITIONS GRAFT_BASE_ISA=$<TARGET_PROPERTY:GRAFT_BASE_ISA>)

# Adds a set to the library, unless GRAFT_KERNELS leaves it out.
macro(graft_offer_kernels isa)
  if(GRAFT_KERNELS STREQUAL "all" OR "${isa}" IN_LIST GRAFT_KERNELS)
    graft_add_kernels(graft ${isa} ${ARGN})
    string(APPEND built_sets ${isa},)
  endif()
endmacro()

set(simd backend/cpu/kernels/simd)
set(built_sets ,)
graft_add_kernels(graft portable ${simd}_portable.h $<$<CONFIG:Emulate>:-O1>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(skylake ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512 ${skylake} -mavx512vnni)
  graft_offer_kernels(avx2 ${simd}_avx2.h ${avx2})
  graft_offer_kernels(avx_vnni ${simd}_avx2.h ${avx2} -mavxvnni BASE avx2 OWN int8_matmul block_matmul)
  graft_offer_kernels(skylake ${simd}_avx512.h ${skylake})
  graft_offer_kernels(avx512 ${simd}_avx512.h ${avx512} BASE skylake OWN int8_matmul block_matmul)
  graft_offer_kernels(avx512_bf16 ${simd}_avx512.h ${avx512} -mavx512bf16 BASE avx512 OWN float_matmul)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass moves loads so far ahead that full tiles run out of registers.
  graft_offer_kernels(neon_dotprod ${simd}_neon.h -march=armv8.2-a+dotprod
    $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns> $<$<CONFIG:Emulate>:-O3>)
endif()
target_compile_definitions(graft_backend PRIVATE GRAFT_KERNEL_SETS="${built_sets}")
