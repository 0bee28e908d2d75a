# Finds what Kiln builds on. Everything is linked statically or header-only, and CUDA contributes
# headers alone: the driver and NVRTC are opened at run time.
find_package(Threads REQUIRED)
find_package(nlohmann_json 3.10 QUIET)
find_path(KILN_FMT_INCLUDE fmt/format.h)
find_path(KILN_SPDLOG_INCLUDE spdlog/spdlog.h)
find_path(KILN_XXHASH_INCLUDE xxhash.h)
find_path(KILN_SQLITE_INCLUDE sqlite3.h)
find_library(KILN_SQLITE_LIBRARY NAMES libsqlite3.a sqlite3)

# Optional. Its shared library would be one more thing that every machine must have.
option(KILN_WITH_REDIS "Build the remote tier, if hiredis is found" ON)
find_path(KILN_HIREDIS_INCLUDE hiredis/hiredis.h)
find_library(KILN_HIREDIS_LIBRARY libhiredis.a)
set(KILN_HAS_HIREDIS 0)
if(KILN_WITH_REDIS AND KILN_HIREDIS_INCLUDE AND KILN_HIREDIS_LIBRARY)
  set(KILN_HAS_HIREDIS 1)
endif()

file(GLOB llvm_roots /usr/lib/llvm-*)
find_path(KILN_LLVM_INCLUDE llvm/Support/Path.h HINTS ${llvm_roots} PATH_SUFFIXES include)
find_library(KILN_LLVM_SUPPORT libLLVMSupport.a HINTS ${KILN_LLVM_INCLUDE}/../lib)
find_library(KILN_LLVM_DEMANGLE libLLVMDemangle.a HINTS ${KILN_LLVM_INCLUDE}/../lib)
set(llvm_libraries ${KILN_LLVM_SUPPORT} ${KILN_LLVM_DEMANGLE})
set(required nlohmann_json_FOUND nlohmann-json3-dev KILN_FMT_INCLUDE libfmt-dev KILN_SPDLOG_INCLUDE libspdlog-dev
  KILN_XXHASH_INCLUDE libxxhash-dev KILN_SQLITE_INCLUDE libsqlite3-dev KILN_SQLITE_LIBRARY libsqlite3-dev
  KILN_LLVM_INCLUDE llvm-dev KILN_LLVM_SUPPORT llvm-dev KILN_LLVM_DEMANGLE llvm-dev)

if(KILN_LLVM_INCLUDE)
  file(STRINGS ${KILN_LLVM_INCLUDE}/llvm/Config/llvm-config.h llvm_version REGEX "define LLVM_VERSION_MAJOR")
  string(REGEX MATCH "[0-9]+" llvm_version "${llvm_version}")
  # Until version 19, LLVM asks terminfo for colours.
  if(llvm_version LESS 19)
    find_library(KILN_TINFO_LIBRARY NAMES libtinfo.a tinfo)
    list(APPEND llvm_libraries ${KILN_TINFO_LIBRARY})
    list(APPEND required KILN_TINFO_LIBRARY libncurses-dev)
  endif()
endif()

while(required)
  list(POP_FRONT required variable package)
  if(NOT ${variable})
    list(APPEND missing ${package})
  endif()
endwhile()
if(missing)
  list(REMOVE_DUPLICATES missing)
  list(JOIN missing " " missing)
  # CMake does not wrap a line that starts with a space.
  message(FATAL_ERROR " Kiln needs these Debian packages, or your system's counterparts: ${missing}")
endif()

# scripts/setup fills .deps/cuda only if no other toolkit will do.
find_path(KILN_CUDA_INCLUDE cudaTypedefs.h
  HINTS ${PROJECT_SOURCE_DIR}/.deps/cuda ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
  PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include)
if(NOT KILN_CUDA_INCLUDE)
  message(FATAL_ERROR " The CUDA headers were not found. Set CUDA_HOME, or run scripts/setup to fetch them.")
endif()

# Optional. The frontend is in PyPI's nvidia-cudnn-frontend, which pip's build and scripts/setup fetch.
option(KILN_WITH_CUDNN "Call cuDNN for attention, if its headers and its frontend's are found" ON)
file(GLOB wheel_roots ${PROJECT_SOURCE_DIR}/.deps/venv/lib/python3*/site-packages)
find_path(KILN_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS ${wheel_roots} PATH_SUFFIXES include)
find_path(KILN_CUDNN_INCLUDE cudnn.h HINTS ${KILN_CUDA_INCLUDE} ${PROJECT_SOURCE_DIR}/.deps/cuda PATH_SUFFIXES include)
set(KILN_HAS_CUDNN 0)
if(KILN_WITH_CUDNN AND KILN_CUDNN_FRONTEND_INCLUDE AND KILN_CUDNN_INCLUDE AND EXISTS ${KILN_CUDA_INCLUDE}/crt/host_defines.h)
  set(KILN_HAS_CUDNN 1)
endif()

add_library(kiln_dependencies INTERFACE)
target_include_directories(kiln_dependencies SYSTEM INTERFACE
  ${KILN_FMT_INCLUDE} ${KILN_SPDLOG_INCLUDE} ${KILN_XXHASH_INCLUDE} ${KILN_SQLITE_INCLUDE}
  ${KILN_LLVM_INCLUDE} ${KILN_CUDA_INCLUDE})
target_compile_definitions(kiln_dependencies INTERFACE FMT_HEADER_ONLY)
target_link_libraries(kiln_dependencies INTERFACE
  nlohmann_json::nlohmann_json ${KILN_SQLITE_LIBRARY} ${llvm_libraries} Threads::Threads ${CMAKE_DL_LIBS})
