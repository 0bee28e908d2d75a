# Embeds the device headers in the library, with a digest of all that decides what a plan is.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cuh)
file(GLOB_RECURSE deciders CONFIGURE_DEPENDS *.cuh
  ${PROJECT_SOURCE_DIR}/jit/engines/*.cpp ${PROJECT_SOURCE_DIR}/jit/engines/*.h
  ${PROJECT_SOURCE_DIR}/heuristics/*.cpp ${PROJECT_SOURCE_DIR}/heuristics/*.h)
list(FILTER deciders EXCLUDE REGEX "/kernel_src/reference/")
list(TRANSFORM headers PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE header_paths)

add_custom_command(OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DROOT=${CMAKE_CURRENT_SOURCE_DIR}" "-DHEADERS=${headers}"
          "-DDECIDERS=${deciders}" -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${header_paths} ${deciders} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding the kernel sources"
  VERBATIM)
add_library(kiln_kernel_src STATIC embedded.cpp)
target_link_libraries(kiln_kernel_src PRIVATE kiln_settings)
