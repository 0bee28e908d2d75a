# A project of its own, which finds an installed Kiln:
#   cmake --install build --prefix PREFIX
#   cmake -S examples/c -B build/example-c -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/example-c
cmake_minimum_required(VERSION 3.22)
project(KilnExampleInC LANGUAGES C)

find_package(Kiln 0.1 REQUIRED)
# For the example's device memory. Kiln itself needs no part of the toolkit at build time.
find_package(CUDAToolkit REQUIRED)

add_executable(linear linear.c)
target_link_libraries(linear PRIVATE Kiln::kiln CUDA::cudart_static)
