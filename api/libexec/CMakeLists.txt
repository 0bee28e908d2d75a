# The helper programs. Kiln looks for them in the folder "libexec" beside its own file, or one folder up.
add_executable(kiln_compiler compiler.cpp)
target_link_libraries(kiln_compiler PRIVATE kiln_support)
# Whatever can compile needs it.
add_dependencies(kiln_compile kiln_compiler)
set_target_properties(kiln_compiler PROPERTIES
  OUTPUT_NAME kiln-compiler RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)

install(TARGETS kiln_compiler DESTINATION libexec)
install(TARGETS kiln_compiler DESTINATION kiln/libexec COMPONENT python EXCLUDE_FROM_ALL)
