// Where NVIDIA's libraries are looked for. Kiln links none of them, and opens each when it is first needed.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "kiln/error.h"

namespace kiln {

// What to hand to dlopen, in order. If `variable` is set, it names the only file. Otherwise each of `names`
// is tried on the loader's path, in the added folders, in CUDA_HOME, in /usr/local/cuda and in the toolkit of
// the build.
std::vector<std::string> library_files(const char* variable, std::initializer_list<const char*> names);

// For the error that tells a user how to get a library.
struct LibrarySource {
  const char* name;
  const char* wheel;
  const char* variable;
  ErrorCode code;
};

// The handle of the first of these files that exists, which is never closed: a library keeps state of its
// own, and a captured graph may point to its kernels.
void* open_library(const std::vector<std::string>& files, const LibrarySource& source);

// For hosts that bring their own libraries, as pip's wheels do. It does not affect one that is open.
void add_library_folder(std::string folder);

}  // namespace kiln
