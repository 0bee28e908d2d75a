# libkiln.so, and the package that find_package(Kiln) finds once it is installed.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Only the layers that define public functions are linked as objects. The rest, with SQLite and LLVM, come
# from archives, whose symbols all stay private.
set(public_layers kiln_graph kiln_session kiln_tuning kiln_c)
list(TRANSFORM public_layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE public_objects)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)

add_library(kiln_shared SHARED ${public_objects})
add_library(Kiln::kiln ALIAS kiln_shared)
target_link_libraries(kiln_shared PRIVATE ${public_layers})
target_link_options(kiln_shared PRIVATE LINKER:--exclude-libs,ALL LINKER:--version-script=${exports})
target_compile_features(kiln_shared INTERFACE cxx_std_20)
target_include_directories(kiln_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/jit/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/api/include>)
# Before 1.0, each minor version may change the interface.
set_target_properties(kiln_shared PROPERTIES
  OUTPUT_NAME kiln EXPORT_NAME kiln LINKER_LANGUAGE CXX LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Kiln)
install(TARGETS kiln_shared EXPORT Kiln INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS kiln_cli)
install(DIRECTORY jit/include/kiln api/include/kiln TYPE INCLUDE)
# The library has no dependency to find, so its target is the whole of the package's configuration.
install(EXPORT Kiln NAMESPACE Kiln:: FILE KilnConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(KilnConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/KilnConfigVersion.cmake DESTINATION ${package_folder})
