# The settings that all of Kiln's own code shares, and the one way to declare a layer.
string(COMPARE EQUAL "${CMAKE_BUILD_TYPE}" Release is_release)
option(KILN_UNITY_BUILD "Compile each folder as one unit: a quicker first build, and slower ones after an edit"
  ${is_release})

add_library(kiln_settings INTERFACE)
target_include_directories(kiln_settings INTERFACE
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/jit/include ${PROJECT_SOURCE_DIR}/api/include)
# In a unity build, GCC's -Wshadow would object to many names of other files. The lint applies clang's.
target_compile_options(kiln_settings INTERFACE
  -Wall -Wextra $<$<NOT:$<BOOL:${KILN_UNITY_BUILD}>>:-Wshadow> -Wno-missing-field-initializers
  -ffunction-sections -fdata-sections $<$<BOOL:${KILN_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # When it optimises, GCC 12 sees an overlapping copy in "text" + std::string.
  target_compile_options(kiln_settings INTERFACE $<$<CONFIG:Release,RelWithDebInfo>:-Wno-restrict>)
endif()
target_link_options(kiln_settings INTERFACE LINKER:--gc-sections LINKER:--as-needed)
target_link_libraries(kiln_settings INTERFACE kiln_dependencies)

# Most of a file's compile time goes to headers that its neighbours include too. The units are folders, not
# batches of a fixed size, so that which file-local names can collide does not change as files are added.
function(kiln_unity_build target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KILN_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# kiln_layer(NAME FOLDERS [USES layer...]) builds the sources under FOLDERS as the static library kiln_NAME.
function(kiln_layer name folders)
  cmake_parse_arguments(layer "" "" "USES" ${ARGN})
  list(TRANSFORM folders APPEND /*.cpp)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folders})
  list(TRANSFORM layer_USES PREPEND kiln_)
  add_library(kiln_${name} STATIC ${sources})
  target_link_libraries(kiln_${name} PUBLIC ${layer_USES} kiln_settings)
  kiln_unity_build(kiln_${name})
endfunction()
