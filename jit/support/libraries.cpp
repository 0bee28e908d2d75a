// Lists the files that may hold one of NVIDIA's libraries, and opens the first.
#include "jit/support/libraries.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <sstream>

#include "jit/support/fail.h"

namespace kiln {
namespace {

struct AddedFolders {
  std::mutex mutex;
  std::vector<std::string> folders;
};

AddedFolders& added() {
  // Never destroyed: other threads may look for a library while the process exits.
  static AddedFolders& folders = *new AddedFolders;
  return folders;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::vector<std::string> added_folders() {
  std::vector<std::string> folders;
  std::istringstream listed(environment("KILN_LIBRARY_PATH"));
  for (std::string folder; std::getline(listed, folder, ':');) {
    if (!folder.empty()) folders.push_back(folder);
  }
  const std::lock_guard lock(added().mutex);
  folders.insert(folders.end(), added().folders.begin(), added().folders.end());
  return folders;
}

std::string path_of(void* library) {
  link_map* mapping = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, &mapping);
  std::error_code ignored;
  return std::filesystem::absolute(mapping->l_name, ignored);
}

void* open_first(const LibrarySource& source, const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    if (void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    if (access(file.c_str(), F_OK) == 0) fail(source.code, "{} cannot be opened: {}", source.name, dlerror());
  }
  fail(source.code,
       "{} was not found: install the CUDA toolkit or the {} wheel, or set {} to the library's file (tried "
       "{})",
       source.name, source.wheel, source.variable, join(files));
}

}  // namespace

std::vector<std::string> library_files(const LibrarySource& source, const std::vector<std::string>& names) {
  if (const std::string file = environment(source.variable); !file.empty()) return {file};

  std::vector<std::string> prefixes{""};  // a bare name searches the loader's path
  for (const std::string& folder : added_folders()) prefixes.push_back(folder + "/");
  for (const std::string& toolkit :
       {environment("CUDA_HOME"), std::string("/usr/local/cuda"), std::string(KILN_BUILD_TOOLKIT)}) {
    if (!toolkit.empty()) prefixes.insert(prefixes.end(), {toolkit + "/lib64/", toolkit + "/lib/"});
  }
  std::vector<std::string> files;
  for (const std::string& name : names) {
    // By its path, which a helper process can open too.
    if (void* loaded = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      files.push_back(path_of(loaded));
      dlclose(loaded);
    }
    for (const std::string& prefix : prefixes) files.push_back(prefix + name);
  }
  return files;
}

Library::Library(const LibrarySource& source, const std::vector<std::string>& files)
    : source_(source), handle_(open_first(source, files)), path_(path_of(handle_)) {}

Library::Function Library::find(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  if (address == nullptr)
    fail(source_.code, "{} is not the {} that Kiln needs: it has no {}", path_, source_.name, name);
  return {address};
}

void add_library_folder(std::string folder) {
  const std::lock_guard lock(added().mutex);
  added().folders.push_back(std::move(folder));
}

bool is_in_added_folder(const std::string& file) {
  const std::vector<std::string> folders = added_folders();
  return std::find(folders.begin(), folders.end(), file.substr(0, file.rfind('/'))) != folders.end();
}

}  // namespace kiln
