# Tests of the CUDA backend's ops. They run on whichever libcuda.so.1 the loader finds, and ctest
# gives them the simulator. Each file is a program of its own, so that the slow ones run in parallel.
add_library(graft_cuda_testing STATIC support.cpp ../cpp/support/experts_cases.cpp
  $<TARGET_OBJECTS:graft_cuda>
  $<TARGET_OBJECTS:graft_backend> $<TARGET_OBJECTS:graft_quant> $<TARGET_OBJECTS:graft_checkpoint>
  $<TARGET_OBJECTS:graft_base>)
get_property(kernel_objects GLOBAL PROPERTY GRAFT_KERNEL_OBJECTS)
get_property(table_objects GLOBAL PROPERTY GRAFT_TABLE_OBJECTS)
list(APPEND kernel_objects ${table_objects})
list(FILTER kernel_objects EXCLUDE REGEX wide)
target_sources(graft_cuda_testing PRIVATE ${kernel_objects})
find_package(GTest REQUIRED)
target_include_directories(graft_cuda_testing PUBLIC . ../cpp ..)
target_include_directories(graft_cuda_testing SYSTEM PUBLIC ${GRAFT_CUDA_INCLUDE_DIR})
target_compile_options(graft_cuda_testing PUBLIC -O0)
target_link_libraries(graft_cuda_testing PUBLIC graft_internal GTest::gmock_main ${CMAKE_DL_LIBS})

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(cuda_${name} ${source})
  target_link_libraries(cuda_${name} PRIVATE graft_cuda_testing)
  add_test(NAME cuda_${name} COMMAND cuda_${name} --gtest_brief=1)
  set_tests_properties(cuda_${name} PROPERTIES LABELS cuda TIMEOUT 1200
    ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/simulator)
endforeach()

# Again on a card with 99 KiB of shared memory, and with the rounding of its tensor cores.
add_test(NAME cuda_attention_test_l4 COMMAND cuda_attention_test --gtest_brief=1 --gtest_filter=*/mma)
set_tests_properties(cuda_attention_test_l4 PROPERTIES LABELS cuda TIMEOUT 1200 ENVIRONMENT
  "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/simulator;GRAFT_SIM_CARD=l4;GRAFT_SIM_EXACT=1")

target_sources(cuda_engine_test PRIVATE ../cpp/support/files.cpp)
target_compile_definitions(cuda_engine_test
  PRIVATE GRAFT_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_link_libraries(cuda_engine_test PRIVATE graft)
set_property(TEST cuda_engine_test APPEND PROPERTY ENVIRONMENT GRAFT_DEVICE=cuda)

# Runs the engine's own tests, those that match any of the patterns, on one simulated card.
function(graft_test_on_gpu name card)
  list(JOIN ARGN ":" filter)
  add_test(NAME cuda_engine_${name} COMMAND graft_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(cuda_engine_${name} PROPERTIES LABELS cuda TIMEOUT 1200 ENVIRONMENT
    "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/simulator;GRAFT_DEVICE=cuda;GRAFT_SIM_CARD=${card}")
endfunction()

# The ThreadSanitizer build of graft_tests leaves most of these out.
if(NOT GRAFT_SANITIZE STREQUAL "thread")
  # With GRAFT_DEVICE=cuda, "reference" means the float32 kernels and "portable" the tensor cores.
  graft_test_on_gpu(models h100 Fixture/AgainstTransformers.The*)
  graft_test_on_gpu(adapters a100 Fixture/PeftOption.*Matches* ALora.* Classifier.* Lifetime.*)
  graft_test_on_gpu(pooling h100 Of/TunedPooledValues.* Of/PooledValues.*/*modules
    Of/PooledValues.*/all_modes* Of/PoolingInvariance.InAny*/causal
    Of/PoolingInvariance.InAny*/bidirectional PoolingSteps.ANonFinite*)
  graft_test_on_gpu(invariance h100 On/Invariance.*/portable)
  graft_test_on_gpu(invariance_in_float32 a100 On/Invariance.*/reference)
  graft_test_on_gpu(families_on_ampere a100 Of/FamilyInvariance.*/qwen3_5_moe_gptq
    Of/FamilyInvariance.*/gemma3 Of/FamilyInvariance.Every*/gpt_oss_mxfp4)
  graft_test_on_gpu(families_on_hopper h100 Of/FamilyInvariance.*/gemma4
    Of/FamilyInvariance.*/llama4 Of/FamilyInvariance.Every*/internvl_fp8
    Of/FamilyInvariance.Every*/deepseek_v3 Of/FamilyInvariance.Every*/nemotron_h)
  graft_test_on_gpu(requests h100 EngineTest.* BusyEngineTest.* Constraints.* SharedPrefix.*
    Of/RecurrentStates.*/qwen35text Of/RecurrentStates.*/granitehybriddense Images.*)
endif()
