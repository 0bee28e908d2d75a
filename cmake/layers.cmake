# The settings that all of Kiln's own code shares, and the one way to declare a layer.
add_library(kiln_settings INTERFACE)
target_include_directories(kiln_settings INTERFACE
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/jit/include ${PROJECT_SOURCE_DIR}/api/include)
target_compile_options(kiln_settings INTERFACE
  -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffunction-sections -fdata-sections
  $<$<BOOL:${KILN_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # When it optimises, GCC 12 sees an overlapping copy in "text" + std::string.
  target_compile_options(kiln_settings INTERFACE $<$<CONFIG:Release,RelWithDebInfo>:-Wno-restrict>)
endif()
target_link_options(kiln_settings INTERFACE LINKER:--gc-sections LINKER:--as-needed)
target_link_libraries(kiln_settings INTERFACE kiln_dependencies)

# kiln_layer(NAME FOLDER [USES layer...]) builds the sources under FOLDER as the static library kiln_NAME.
function(kiln_layer name folder)
  cmake_parse_arguments(layer "" "" "USES" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(TRANSFORM layer_USES PREPEND kiln_)
  add_library(kiln_${name} STATIC ${sources})
  target_link_libraries(kiln_${name} PUBLIC ${layer_USES} kiln_settings)
  kiln_batch(kiln_${name})
endfunction()
