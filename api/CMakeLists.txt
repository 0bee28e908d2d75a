kiln_layer(session session USES heuristics cache)
set_source_files_properties(session/session.cpp PROPERTIES COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")
kiln_layer(harness harness USES session reference)
kiln_layer(standard standard USES graph)

option(KILN_BUILD_PYTHON "Build the Python package, which needs nanobind" OFF)
if(KILN_BUILD_PYTHON)
  add_subdirectory(python)
endif()
