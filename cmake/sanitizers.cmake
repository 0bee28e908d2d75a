# KILN_SANITIZE=address builds everything under ASan and UBSan, with libFuzzer's coverage, so that the tests
# and the fuzzers share their objects. KILN_SANITIZE=thread builds under TSan. Both need Clang.
set(KILN_SANITIZE "" CACHE STRING "address or thread")
if(NOT KILN_SANITIZE)
  return()
elseif(KILN_SANITIZE STREQUAL address)
  set(sanitizers address,undefined,fuzzer-no-link)
elseif(KILN_SANITIZE STREQUAL thread)
  set(sanitizers thread)
else()
  message(FATAL_ERROR "KILN_SANITIZE is ${KILN_SANITIZE}, but must be address or thread")
endif()
add_compile_options(-fsanitize=${sanitizers} -fno-sanitize-recover=all -gline-tables-only)
add_link_options(-fsanitize=${sanitizers})

# Without optimisation, most of a file's time goes to the standard headers, so they are parsed once.
set(headers algorithm array atomic chrono functional map memory mutex optional set span stdexcept string
  string_view thread variant vector fmt/core.h)
list(TRANSFORM headers REPLACE ".+" "#include <\\0>\n")
string(JOIN "" text ${headers})
set(precompiled ${PROJECT_BINARY_DIR}/standard.h)
file(CONFIGURE OUTPUT ${precompiled} CONTENT "${text}")
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fPIC -fvisibility=hidden -fvisibility-inlines-hidden
          -fsanitize=${sanitizers} -fpch-instantiate-templates -Xclang -fno-pch-timestamp
          -x c++-header ${precompiled} -o ${precompiled}.pch)
add_compile_options("SHELL:-include-pch ${precompiled}.pch" -fPIC)
