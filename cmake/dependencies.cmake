# Finds what Kiln builds on. Everything is linked statically or header-only, and CUDA contributes
# headers alone: the driver and NVRTC are opened at run time.
find_package(Threads REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_path(KILN_FMT_INCLUDE fmt/core.h REQUIRED)
find_path(KILN_SPDLOG_INCLUDE spdlog/spdlog.h REQUIRED)
find_path(KILN_XXHASH_INCLUDE xxhash.h REQUIRED)
find_path(KILN_SQLITE_INCLUDE sqlite3.h REQUIRED)
find_library(KILN_SQLITE_LIBRARY NAMES libsqlite3.a sqlite3 REQUIRED)

# Optional. Its shared library would be one more thing that every machine must have.
option(KILN_WITH_REDIS "Build the remote tier, if hiredis is found" ON)
find_path(KILN_HIREDIS_INCLUDE hiredis/hiredis.h)
find_library(KILN_HIREDIS_LIBRARY libhiredis.a)
set(KILN_HAS_HIREDIS 0)
if(KILN_WITH_REDIS AND KILN_HIREDIS_INCLUDE AND KILN_HIREDIS_LIBRARY)
  set(KILN_HAS_HIREDIS 1)
endif()

file(GLOB llvm_roots /usr/lib/llvm-*)
find_path(KILN_LLVM_INCLUDE llvm/Support/Path.h HINTS ${llvm_roots} PATH_SUFFIXES include REQUIRED)
find_library(KILN_LLVM_SUPPORT libLLVMSupport.a HINTS ${KILN_LLVM_INCLUDE}/../lib REQUIRED)
find_library(KILN_LLVM_DEMANGLE libLLVMDemangle.a HINTS ${KILN_LLVM_INCLUDE}/../lib REQUIRED)
find_library(KILN_TINFO_LIBRARY NAMES libtinfo.a tinfo REQUIRED)

# scripts/setup fills .deps/cuda only if no other toolkit will do.
find_path(KILN_CUDA_INCLUDE cudaTypedefs.h
  HINTS ${PROJECT_SOURCE_DIR}/.deps/cuda ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
  PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include)
if(NOT KILN_CUDA_INCLUDE)
  message(FATAL_ERROR "The CUDA headers were not found. Set CUDA_HOME, or run scripts/setup to fetch them.")
endif()

add_library(kiln_dependencies INTERFACE)
target_include_directories(kiln_dependencies SYSTEM INTERFACE
  ${KILN_FMT_INCLUDE} ${KILN_SPDLOG_INCLUDE} ${KILN_XXHASH_INCLUDE} ${KILN_SQLITE_INCLUDE}
  ${KILN_LLVM_INCLUDE} ${KILN_CUDA_INCLUDE})
target_link_libraries(kiln_dependencies INTERFACE
  nlohmann_json::nlohmann_json ${KILN_SQLITE_LIBRARY} ${KILN_LLVM_SUPPORT} ${KILN_LLVM_DEMANGLE}
  ${KILN_TINFO_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
