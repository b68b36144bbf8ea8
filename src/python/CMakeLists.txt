find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOSTRIP ${binding_sources})
target_link_libraries(_core PRIVATE graft)
target_include_directories(_core PRIVATE ..)
target_compile_definitions(_core PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")
install(TARGETS _core LIBRARY DESTINATION graft COMPONENT python)

nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core>
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt DEPENDS _core stub_patterns.txt)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION graft COMPONENT python)

add_custom_target(python_package DEPENDS core_stub $<TARGET_NAME_IF_EXISTS:graft-rank>)
