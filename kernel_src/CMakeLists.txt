# Embeds the device headers in the library, with a digest of all that decides what a plan is.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.cuh ${PROJECT_SOURCE_DIR}/jit/reference/*.cuh)
file(GLOB_RECURSE deciders CONFIGURE_DEPENDS *.cuh)
foreach(folder heuristics jit/engines jit/codegen jit/fusion)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp ${PROJECT_SOURCE_DIR}/${folder}/*.h)
  list(APPEND deciders ${files})
endforeach()

add_custom_command(OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DROOT=${PROJECT_SOURCE_DIR}" "-DHEADERS=${headers}"
          "-DDECIDERS=${deciders}" -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${headers} ${deciders} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding the kernel sources"
  VERBATIM)
add_library(kiln_kernel_src STATIC embedded.cpp)
target_link_libraries(kiln_kernel_src PRIVATE kiln_settings)
