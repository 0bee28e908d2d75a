// Finds and opens NVIDIA's libraries. Kiln links none of them, and opens each when it is first needed.
#pragma once

#include <string>
#include <vector>

#include "kiln/error.h"

namespace kiln {

// What errors say of a library, and of how to get it.
struct LibrarySource {
  const char* name;
  const char* wheel;
  const char* variable;
  ErrorCode code;
};

inline constexpr LibrarySource nvrtc_source{"NVRTC", "nvidia-cuda-nvrtc", "KILN_NVRTC", ErrorCode::compiler};
inline constexpr LibrarySource nvjitlink_source{"nvJitLink", "nvidia-nvjitlink", "KILN_NVJITLINK",
                                                ErrorCode::compiler};

// What to hand to dlopen, in order. If the source's variable is set, it names the only file. Otherwise each
// of `names` is tried as this process has loaded it, on the loader's path, in the added folders, in
// CUDA_HOME, in /usr/local/cuda and in the toolkit of the build.
std::vector<std::string> library_files(const LibrarySource& source, const std::vector<std::string>& names);

// It is never closed: a library keeps state of its own, and a captured graph may point to its kernels.
class Library {
 public:
  // Becomes whichever pointer to a function it initialises.
  struct Function {
    template <class Signature>
    operator Signature*() const {
      return reinterpret_cast<Signature*>(address);
    }
    void* address;
  };

  // Opens the first of these files that exists. This and find() throw Error, with the source's code.
  Library(const LibrarySource& source, const std::vector<std::string>& files);

  const std::string& path() const { return path_; }
  // The path of a file in the library's folder.
  std::string beside(const std::string& file) const { return path_.substr(0, path_.rfind('/') + 1) + file; }
  Function find(const std::string& name) const;

 private:
  LibrarySource source_;
  void* handle_;
  std::string path_;
};

// For hosts that bring their own libraries, as pip's wheels do. It does not affect one that is open.
// The folders in KILN_LIBRARY_PATH count as added.
void add_library_folder(std::string folder);
bool is_in_added_folder(const std::string& file);

}  // namespace kiln
