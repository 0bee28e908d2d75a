# One test program for each folder, mirroring the sources.
find_package(doctest REQUIRED)

file(GLOB fixtures CONFIGURE_DEPENDS support/*.cpp)
add_library(kiln_test_support STATIC ${fixtures})
target_link_libraries(kiln_test_support PUBLIC doctest::doctest kiln_tuning kiln_c kiln_model)
target_compile_definitions(kiln_test_support PUBLIC KILN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Test code is many macros and little work: optimising it costs more than it saves.
target_compile_options(kiln_test_support PUBLIC -O0)
kiln_unity_build(kiln_test_support)

add_subdirectory(simulator)

file(GLOB_RECURSE folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(TRANSFORM folders REPLACE "/[^/]*$" "")
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  string(REPLACE "/" "_" name test_${folder})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE kiln_test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  kiln_unity_build(${name})
  if(NOT folder STREQUAL simulated)
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()

# Each GPU has so few SMs that small cases take several waves, and a seed of its own for the order of warps.
add_dependencies(test_simulated kiln_simulator kiln_checker)
foreach(arch 90 80 86 89 100 120)
  add_test(NAME simulated_sm${arch}
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/simulate sm_${arch}:4 $<TARGET_FILE:test_simulated>)
  set_tests_properties(simulated_sm${arch} PROPERTIES LABELS simulated
    ENVIRONMENT "KILN_BUILD_DIR=${PROJECT_BINARY_DIR};KILN_SIMULATOR_SEED=${arch}")
endforeach()

add_executable(sweep ${PROJECT_SOURCE_DIR}/scripts/bench/sweep.cpp)
target_link_libraries(sweep PRIVATE kiln_tuning)

# test/project builds the examples against the installed package. This target only tells linters their flags.
file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*/*.cpp)
add_library(kiln_examples OBJECT EXCLUDE_FROM_ALL ${examples})
target_link_libraries(kiln_examples PRIVATE kiln_settings)

add_executable(host_cost ${PROJECT_SOURCE_DIR}/scripts/bench/host_cost.cpp)
target_link_libraries(host_cost PRIVATE kiln_session)

set_source_files_properties(cache/remote/redis_test.cpp PROPERTIES COMPILE_DEFINITIONS KILN_TESTS_REDIS=${KILN_HAS_HIREDIS})

add_executable(stress EXCLUDE_FROM_ALL stress/stress.cpp)
target_link_libraries(stress PRIVATE kiln_test_support)

foreach(user test_api_cli stress)
  target_compile_definitions(${user} PRIVATE KILN_PROGRAM="$<TARGET_FILE:kiln_cli>")
  add_dependencies(${user} kiln_cli)
endforeach()

# For scripts/sanitize. They build only the layers that they test.
if(KILN_SANITIZE)
  file(GLOB_RECURSE cache_tests CONFIGURE_DEPENDS cache/*.cpp)
  set(cache_support support/main.cpp support/child.cpp support/sample_plans.cpp support/scratch_cache.cpp)
  add_executable(sanitized_cache ${cache_support} ${cache_tests})
  add_executable(sanitized_session ${cache_support} support/recorder.cpp
    api/session/launch_test.cpp api/session/server_test.cpp)
  # launch_test.cpp has its own operator new, for a test that is not run here. The sanitizer's comes first.
  target_link_options(sanitized_session PRIVATE LINKER:--allow-multiple-definition)
  foreach(layer cache session)
    target_link_libraries(sanitized_${layer} PRIVATE doctest::doctest kiln_${layer})
    target_compile_definitions(sanitized_${layer} PRIVATE KILN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
    kiln_unity_build(sanitized_${layer})
  endforeach()
endif()

file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*_fuzzer.cpp)
foreach(source IN LISTS fuzzers)
  cmake_path(GET source STEM name)
  # They link only with KILN_SANITIZE=address. Other trees tell linters their flags.
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE kiln_cache kiln_engines)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  target_compile_definitions(${name} PRIVATE KILN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
endforeach()
