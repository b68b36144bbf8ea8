# The CUDA backend. nvcc only makes fatbins, which are embedded as data, and the driver is loaded at
# run time, so nothing of NVIDIA's is linked.
set(GRAFT_CUDA_ARCHITECTURES "80;90;100;120" CACHE STRING
  "The GPUs to assemble kernels for. For any other, the driver compiles the PTX at start")

set(cuda_dir ${PROJECT_SOURCE_DIR}/src/backend/cuda)
# With -fmad=false, two variants of a kernel cannot round the same sum differently. The PTX stays
# uncompressed and has line numbers, for the simulator.
set(GRAFT_NVCC_FLAGS -fatbin -std=c++20 -fmad=false -lineinfo --no-compress
  --expt-relaxed-constexpr -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include)
if(GRAFT_CUDA AND NOT CMAKE_CROSSCOMPILING AND NOT GRAFT_BUILD_FUZZERS)
  find_package(CUDAToolkit 12 QUIET)
endif()
# An nvcc that refuses this machine's C++ compiler must not stop the rest of the build.
if(GRAFT_CUDA AND CUDAToolkit_FOUND AND NOT GRAFT_NVCC_WORKS)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${GRAFT_NVCC_FLAGS} -arch=compute_80
    -o ${PROJECT_BINARY_DIR}/trial.fatbin ${cuda_dir}/kernels/copy.cu
    RESULT_VARIABLE nvcc_status ERROR_VARIABLE nvcc_errors)
  if(nvcc_status EQUAL 0)
    set(GRAFT_NVCC_WORKS ON CACHE INTERNAL "")
  else()
    message(WARNING "nvcc cannot compile a kernel:\n${nvcc_errors}")
  endif()
endif()
if(NOT (GRAFT_CUDA AND CUDAToolkit_FOUND AND GRAFT_NVCC_WORKS))
  message(STATUS "Building without the CUDA backend, which needs nvcc 12 or later")
  target_sources(graft PRIVATE ${cuda_dir}/without_cuda.cpp)
  return()
endif()
set(GRAFT_NVCC ${CUDAToolkit_NVCC_EXECUTABLE})
set(GRAFT_CUDA_INCLUDE_DIR ${CUDAToolkit_INCLUDE_DIRS})
if(CUDAToolkit_VERSION VERSION_LESS 12.8)
  list(REMOVE_ITEM GRAFT_CUDA_ARCHITECTURES 100 120)
endif()

# Compiles `source` into the file `output`: PTX for compute_80, and machine code for each
# architecture. A source named *_sm90a.cu is for Hopper alone, and one that includes overlap.cuh is
# compiled once more for Hopper. What the compilers say of registers, spills and warnings goes into
# `output`.log, which bench/gpu/counts.py reads.
function(graft_add_fatbin output source)
  get_filename_component(source ${source} ABSOLUTE)
  file(STRINGS ${source} overlaps REGEX "#include .*/overlap\\.cuh")
  set(portable ${GRAFT_CUDA_ARCHITECTURES})
  set(hopper "")
  if(source MATCHES "_sm90a\\.cu$")
    set(hopper 90a)
  elseif(overlaps)
    set(hopper 90)
    list(REMOVE_ITEM portable 90)
  endif()
  set(codes "")
  if(NOT hopper STREQUAL "90a")
    list(TRANSFORM portable PREPEND compute_80,code=sm_)
    list(APPEND codes compute_80,code=compute_80 ${portable})
  endif()
  if(hopper)
    list(APPEND codes compute_${hopper},code=compute_${hopper})
    if(90 IN_LIST GRAFT_CUDA_ARCHITECTURES)
      list(APPEND codes compute_${hopper},code=sm_${hopper})
    endif()
  endif()
  list(TRANSFORM codes PREPEND -gencode=arch=)
  get_filename_component(name ${source} NAME)
  add_custom_command(OUTPUT ${output} DEPENDS ${source} DEPFILE ${output}.d VERBATIM
    COMMAND ${GRAFT_NVCC} ${GRAFT_NVCC_FLAGS} -Xptxas -v ${codes} -MD -MF ${output}.d -o ${output}
      ${source} 2> ${output}.log || sh -c "cat \"$0\" && false" ${output}.log
    COMMENT "Building CUDA kernels ${name}")
endfunction()

file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS ${cuda_dir}/kernels/*.cu)
set(fatbin_dir ${PROJECT_BINARY_DIR}/fatbins)
file(MAKE_DIRECTORY ${fatbin_dir})
set(fatbins "")
set(fatbin_list "")
foreach(source ${cuda_kernel_sources})
  get_filename_component(name ${source} NAME_WE)
  graft_add_fatbin(${fatbin_dir}/${name}.fatbin ${source})
  list(APPEND fatbins ${fatbin_dir}/${name}.fatbin)
  string(APPEND fatbin_list "GRAFT_FATBIN(${name}, \"${fatbin_dir}/${name}.fatbin\")\n")
endforeach()
file(CONFIGURE OUTPUT ${fatbin_dir}/fatbin_list.inc CONTENT "${fatbin_list}")

file(GLOB cuda_sources CONFIGURE_DEPENDS ${cuda_dir}/*.cpp)
list(REMOVE_ITEM cuda_sources ${cuda_dir}/without_cuda.cpp)
graft_add_folder(cuda ${cuda_sources} ${fatbins})
set_target_properties(graft_cuda PROPERTIES UNITY_BUILD OFF)
target_include_directories(graft_cuda SYSTEM PRIVATE ${GRAFT_CUDA_INCLUDE_DIR})
target_link_libraries(graft PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(${cuda_dir}/fatbins.cpp PROPERTIES OBJECT_DEPENDS "${fatbins}"
  INCLUDE_DIRECTORIES ${fatbin_dir} SKIP_UNITY_BUILD_INCLUSION ON)
