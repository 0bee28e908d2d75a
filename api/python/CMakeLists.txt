# The Python package. The target kiln_python lays it out in <build>/python, for PYTHONPATH; pip installs the
# component "python".
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(kiln_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN kiln ${sources})
set_target_properties(kiln_native PROPERTIES OUTPUT_NAME _native)
target_link_libraries(kiln_native PRIVATE kiln_tuning kiln_ops)
kiln_unity_build(kiln_native)
# A process may hold another LLVM, SQLite or libkiln.so, and none of them may bind to ours.
target_link_options(kiln_native PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS kiln_native DESTINATION kiln COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS kiln_cli DESTINATION kiln/bin COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY kiln DESTINATION . COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)

add_custom_target(kiln_python
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component python --strip
          --prefix ${PROJECT_BINARY_DIR}/python
  DEPENDS kiln_native kiln_cli)
