file(GLOB GRAFT_KERNEL_SOURCES CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cpu/kernels/*.cpp)

# Compiles the kernels into `owner`, in the namespace `isa`, over a vector layer and with the
# compiler flags that follow it.
function(graft_add_kernels owner isa simd_header)
  set(target graft_kernels_${isa})
  add_library(${target} OBJECT ${GRAFT_KERNEL_SOURCES})
  target_link_libraries(${target} PRIVATE graft_internal)
  target_compile_definitions(${target} PRIVATE GRAFT_ISA=${isa} GRAFT_SIMD_HEADER="${simd_header}")
  target_compile_options(${target} PRIVATE ${ARGN})
  # Kernels are single-threaded and wholly unrolled: only the check of addresses is worth its time.
  if(GRAFT_SANITIZE)
    target_compile_options(${target} PRIVATE -O1 -fno-sanitize=undefined,thread)
  endif()
  target_sources(${owner} PRIVATE $<TARGET_OBJECTS:${target}>)
  set_property(GLOBAL APPEND PROPERTY GRAFT_KERNEL_OBJECTS $<TARGET_OBJECTS:${target}>)
endfunction()

set(simd backend/cpu/kernels/simd)
graft_add_kernels(graft portable ${simd}_portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(skylake ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512 ${skylake} -mavx512vnni)
  graft_add_kernels(graft avx2 ${simd}_avx2.h ${avx2})
  graft_add_kernels(graft skylake ${simd}_avx512.h ${skylake})
  graft_add_kernels(graft avx512 ${simd}_avx512.h ${avx512})
  graft_add_kernels(graft avx512_bf16 ${simd}_avx512.h ${avx512} -mavx512bf16)
endif()
