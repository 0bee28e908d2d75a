# The simulated GPU: a libcuda.so.1 that scripts/simulate puts before the machine's. It is not installed.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(kiln_simulator SHARED ${sources})
target_link_libraries(kiln_simulator PRIVATE kiln_target)
target_link_options(kiln_simulator PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(kiln_simulator PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
kiln_unity_build(kiln_simulator)

# It is optimised in every kind of build. Registers and memory hold values of any type, and each instruction
# rounds by itself.
target_compile_options(kiln_simulator PRIVATE
  -O2 -ftree-vectorize -fno-strict-aliasing -ffp-contract=off -fno-math-errno -fno-trapping-math)
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
  KILN_HOST_HAS_AVX2)
if(KILN_HOST_HAS_AVX2)
  target_compile_options(kiln_simulator PRIVATE -mavx2 -mfma)
endif()
