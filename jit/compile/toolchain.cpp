// Finds NVRTC and nvJitLink, chooses their options, and keeps the pool of helpers that run them.
// api/libexec/compiler.cpp is the other end, and describes the requests.
#include "jit/compile/toolchain.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <semaphore>
#include <thread>

#include "jit/launch/driver.h"
#include "jit/support/fail.h"
#include "jit/support/libraries.h"
#include "jit/support/process.h"

namespace kiln {
namespace {

// The slowest of Kiln's own kernels takes under a tenth of this.
constexpr std::chrono::seconds default_compile_timeout(120);

// Starts helpers as threads ask for them, up to one for each processor.
class CompilerPool {
 public:
  // Never destroyed: other threads may compile while the process exits. A forked child makes its own.
  static CompilerPool& of_this_process() {
    static std::atomic<CompilerPool*> current = nullptr;
    CompilerPool* pool = current;
    if (pool != nullptr && pool->owner_ == getpid()) return *pool;
    auto fresh = std::make_unique<CompilerPool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  Message call(const Message& request) {
    const auto timeout = timeout_setting("KILN_COMPILE_TIMEOUT", default_compile_timeout);
    slots_.acquire();
    const std::shared_ptr<void> slot(nullptr, [this](void* /*nothing*/) { slots_.release(); });
    try {
      return call_on(take_idle(), request, timeout);
    } catch (const HelperFailure& failure) {
      // It may have been ending of idleness, or have been killed for no fault of this request.
      if (failure.cause != HelperFailure::Cause::crashed) throw;
    }
    return call_on(nullptr, request, timeout);
  }

 private:
  std::unique_ptr<HelperProcess> take_idle() {
    const std::lock_guard lock(mutex_);
    std::erase_if(idle_, [](const auto& helper) { return helper->has_ended(); });
    if (idle_.empty()) return nullptr;
    // The latest, so that the others can end.
    auto helper = std::move(idle_.back());
    idle_.pop_back();
    return helper;
  }

  // A helper that fails in any way is not used again.
  Message call_on(std::unique_ptr<HelperProcess> helper, const Message& request,
                  std::chrono::milliseconds timeout) {
    if (helper == nullptr) helper = std::make_unique<HelperProcess>("kiln-compiler");
    Message reply = helper->call(request, timeout);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(helper));
    return reply;
  }

  const pid_t owner_ = getpid();
  std::counting_semaphore<> slots_{std::max(2U, std::thread::hardware_concurrency())};
  std::mutex mutex_;
  std::vector<std::unique_ptr<HelperProcess>> idle_;
};

Message ask_compiler(const Message& request) {
  try {
    return CompilerPool::of_this_process().call(request);
  } catch (const HelperFailure& failure) {
    if (failure.cause != HelperFailure::Cause::timed_out) throw;
    throw HelperFailure(failure.cause,
                        fmt::format("{}; KILN_COMPILE_TIMEOUT sets the limit", failure.what()));
  }
}

Tool find_tool(const LibrarySource& source, Message request, const std::vector<std::string>& files) {
  request.insert(request.end(), files.begin(), files.end());
  const Message found = ask_compiler(request);
  return {found.at(0),
          {std::stoi(found.at(1)), std::stoi(found.at(2))},
          fmt::format("{} {}.{}", source.name, found[1], found[2])};
}

Tool find_linker() {
  const Tool& nvrtc = system_nvrtc();
  const std::string name = fmt::format("libnvJitLink.so.{}", nvrtc.version.first);
  std::vector<std::string> files = library_files(nvjitlink_source, {name});
  if (files.size() > 1) {
    // It must be as new as NVRTC, so NVRTC's neighbour comes first. CUDA 12's wheels have a folder for each.
    const std::filesystem::path folder = std::filesystem::path(nvrtc.path).parent_path();
    files.insert(files.begin(), {folder / name, folder / "../../nvjitlink/lib" / name});
  }
  return find_tool(nvjitlink_source, {"find linker", std::to_string(nvrtc.version.first)}, files);
}

// Threads may race to find it. A lock, or a static's guard, could be held at a fork and never be released.
const Tool& find_once(std::atomic<const Tool*>& known, Tool (*find)()) {
  const Tool* tool = known;
  if (tool != nullptr) return *tool;
  auto found = std::make_unique<const Tool>(find());
  return known.compare_exchange_strong(tool, found.get()) ? *found.release() : *tool;
}

ToolResult run_tool(const Message& request) {
  Message reply = ask_compiler(request);
  return {std::move(reply.at(0)), std::move(reply.at(1))};
}

}  // namespace

std::vector<std::string> nvrtc_files(int driver_version) {
  std::vector<std::string> names{"libnvrtc.so.13", "libnvrtc.so.12"};
  // A cubin needs a driver of its compiler's major version. Where only the newer is here, it can still warm a
  // cache for other machines.
  if (driver_version / 1000 == 12) std::swap(names[0], names[1]);
  std::vector<std::string> files = library_files(nvrtc_source, names);
  // With no driver to go by, as when an image is built, the host's own wheels tell best what will run it.
  if (driver_version == 0) std::stable_partition(files.begin(), files.end(), is_in_added_folder);
  return files;
}

Tool find_nvrtc(const std::vector<std::string>& files) {
  return find_tool(nvrtc_source, {"find nvrtc"}, files);
}

const Tool& system_nvrtc() {
  static std::atomic<const Tool*> known = nullptr;
  return find_once(known, [] { return find_nvrtc(nvrtc_files(installed_driver_version())); });
}

const Tool& system_linker() {
  static std::atomic<const Tool*> known = nullptr;
  return find_once(known, find_linker);
}

std::vector<std::string> compiler_options(Arch arch, CompileTo output) {
  std::vector<std::string> options{fmt::format("--gpu-architecture={}", arch_name(arch)), "-std=c++20",
                                   "-default-device",
                                   output == CompileTo::cubin ? "--ptxas-options=-v" : "-dlto"};
  const std::pair<int, int> version = system_nvrtc().version;
  // Leaves out textures and the device runtime, which no kernel uses and each compile would parse.
  if (version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // From 12.9 NVRTC has a cache of its own, for which it would start the driver.
  if (version >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

ToolResult run_nvrtc(const std::string& file, const std::string& text, Arch arch, CompileTo output,
                     const std::vector<EmbeddedHeader>& headers) {
  Message request{"compile",
                  system_nvrtc().path,
                  output == CompileTo::cubin ? "CUBIN" : "LTOIR",
                  join(compiler_options(arch, output), "\n"),
                  file,
                  text};
  for (const EmbeddedHeader& header : headers) request.insert(request.end(), {header.path, header.text});
  return run_tool(request);
}

ToolResult link_modules(std::span<const std::string_view> modules, std::string_view entry, Arch arch,
                        LinkTo output) {
  const bool to_cubin = output == LinkTo::cubin;
  Message request{"link", std::to_string(system_nvrtc().version.first), system_linker().path,
                  to_cubin ? "LinkedCubin" : "LinkedPtx",
                  fmt::format("-arch={}\n-kernels-used={}\n-lto\n-Xptxas=-v{}", arch_name(arch), entry,
                              to_cubin ? "" : "\n-ptx\n-O0")};
  request.insert(request.end(), modules.begin(), modules.end());
  return run_tool(request);
}

}  // namespace kiln
