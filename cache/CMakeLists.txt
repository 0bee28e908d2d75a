kiln_layer(cache . USES compile)
if(KILN_HAS_HIREDIS)
  target_include_directories(kiln_cache SYSTEM PRIVATE ${KILN_HIREDIS_INCLUDE})
  target_link_libraries(kiln_cache PRIVATE ${KILN_HIREDIS_LIBRARY})
  set_source_files_properties(remote/redis.cpp PROPERTIES COMPILE_DEFINITIONS KILN_HAS_HIREDIS)
endif()
# The assertions in LLVM's folder iterator print through its terminal streams, which libkiln.so must not need.
set_source_files_properties(remote/shared_folder.cpp tiers.cpp PROPERTIES COMPILE_DEFINITIONS NDEBUG)
