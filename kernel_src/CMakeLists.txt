# Embeds the device headers in the library, with a digest of all the source that decides a plan.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.cuh ${PROJECT_SOURCE_DIR}/jit/reference/*.cuh)

set(patterns "")
foreach(folder api/session heuristics jit kernel_src)
  foreach(extension cpp cuh h inc)
    list(APPEND patterns ${PROJECT_SOURCE_DIR}/${folder}/*.${extension})
  endforeach()
endforeach()
file(GLOB_RECURSE inputs CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
# The reference only checks plans.
list(FILTER inputs EXCLUDE REGEX "^jit/reference/")
list(JOIN inputs "\n" lines)
set(input_list ${PROJECT_BINARY_DIR}/digest_inputs.txt)
file(CONFIGURE OUTPUT ${input_list} CONTENT "${lines}\n")
list(TRANSFORM inputs PREPEND ${PROJECT_SOURCE_DIR}/)

add_custom_command(OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DROOT=${PROJECT_SOURCE_DIR}" "-DHEADERS=${headers}"
          "-DDIGEST_INPUTS=${input_list}" -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${headers} ${inputs} ${input_list} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding the kernel sources"
  VERBATIM)
add_library(kiln_kernel_src STATIC embedded.cpp)
target_link_libraries(kiln_kernel_src PRIVATE kiln_settings)
