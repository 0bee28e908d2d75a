cmake_minimum_required(VERSION 3.22)
# LLVM's package configuration needs C to be enabled.
project(Kiln VERSION 0.1.0 LANGUAGES C CXX)

option(KILN_BUILD_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(KILN_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

add_subdirectory(kernel_src)
add_subdirectory(jit)
add_subdirectory(cache)
add_subdirectory(heuristics)
add_subdirectory(api)
include(cmake/library.cmake)

if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
