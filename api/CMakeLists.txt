kiln_layer(session session USES heuristics cache)
set_source_files_properties(session/session.cpp PROPERTIES COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")
kiln_layer(harness harness USES session reference)
