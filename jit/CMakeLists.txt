kiln_layer(support support)
kiln_layer(target target USES support)
kiln_layer(graph graph USES support)
kiln_layer(launch launch USES graph target)
kiln_layer(compile compile USES launch kernel_src)
kiln_layer(reference reference USES compile)
kiln_layer(fusion fusion USES launch)
kiln_layer(codegen codegen USES fusion compile)
# The registry lists the vendors' engines, so the two folders are one library.
kiln_layer(engines "engines;vendor" USES codegen)
# cuDNN's frontend takes a minute to compile, and has little to do.
set(cudnn_includes ${KILN_CUDNN_FRONTEND_INCLUDE} ${KILN_CUDNN_INCLUDE})
list(TRANSFORM cudnn_includes PREPEND -isystem)
set_source_files_properties(vendor/cudnn/library.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS KILN_HAS_CUDNN=${KILN_HAS_CUDNN} COMPILE_OPTIONS "$<${KILN_HAS_CUDNN}:-O0;${cudnn_includes}>")
# The host compiles some of the same headers as NVRTC.
target_include_directories(kiln_codegen PUBLIC ${PROJECT_SOURCE_DIR}/kernel_src)

# The last place where NVIDIA's libraries are looked for. A wheel goes to other machines, and has none.
if(NOT SKBUILD)
  cmake_path(GET KILN_CUDA_INCLUDE PARENT_PATH toolkit)
endif()
set_source_files_properties(support/libraries.cpp PROPERTIES COMPILE_DEFINITIONS KILN_BUILD_TOOLKIT="${toolkit}")
set_source_files_properties(support/logger.cpp PROPERTIES COMPILE_DEFINITIONS SPDLOG_FMT_EXTERNAL=)
