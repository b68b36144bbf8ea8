# It links only the kernels and what they need, so that a cross build is quick and needs no library.
get_property(kernel_objects GLOBAL PROPERTY GRAFT_KERNEL_OBJECTS)
get_property(table_objects GLOBAL PROPERTY GRAFT_TABLE_OBJECTS)
set(src ${PROJECT_SOURCE_DIR}/src)
add_executable(graft_kernel_digests kernel_digests.cpp ${kernel_objects} ${table_objects}
  ${src}/backend/cpu/instruction_sets.cpp ${src}/backend/cpu/self_test.cpp
  ${src}/base/repeatable_math.cpp)
target_link_libraries(graft_kernel_digests PRIVATE graft_xxhash)
target_include_directories(graft_kernel_digests PRIVATE ${src})
target_compile_definitions(graft_kernel_digests PRIVATE GRAFT_KERNEL_SETS="${GRAFT_BUILT_SETS}")
if(TARGET graft_stand_ins)
  target_link_libraries(graft_kernel_digests PRIVATE graft_stand_ins)
else()
  target_compile_definitions(graft_kernel_digests PRIVATE GRAFT_NO_STAND_IN)
endif()

add_test(NAME every_set_gives_the_same_bits COMMAND graft_kernel_digests)

add_test(NAME outputs_avoid_the_c_librarys_math
  COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check_math_calls.sh ${src})
