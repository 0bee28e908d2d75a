# The helper programs. Kiln looks for them in the folder "libexec" beside its own file, or one folder up.
foreach(helper compiler checker)
  add_executable(kiln_${helper} ${helper}.cpp)
  set_target_properties(kiln_${helper} PROPERTIES
    OUTPUT_NAME kiln-${helper} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
  install(TARGETS kiln_${helper} DESTINATION libexec)
  install(TARGETS kiln_${helper} DESTINATION kiln/libexec COMPONENT python EXCLUDE_FROM_ALL)
endforeach()
target_link_libraries(kiln_compiler PRIVATE kiln_support)
target_link_libraries(kiln_checker PRIVATE kiln_tuning)
# Whatever can compile needs it.
add_dependencies(kiln_compile kiln_compiler)
