// kiln doctor: reports on the driver, the GPUs, NVRTC and the cache.
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>

#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"
#include "jit/compile/compiler.h"
#include "jit/launch/machine.h"
#include "jit/support/fail.h"

namespace kiln::cli {
namespace {

template <class Probe>
Finding examine(const char* topic, Probe probe) {
  try {
    return {topic, true, probe()};
  } catch (const Error& error) {
    return {topic, false, error.what()};
  }
}

std::string describe_driver() { return "for CUDA " + system_driver().cuda_version(); }

std::string describe_gpus() {
  if (!has_gpu()) fail(ErrorCode::device, "none; all commands but run and warm --tune work with --gpu NAME");
  std::vector<std::string> gpus;
  for (int device = 0; device < system_machine().device_count(); ++device) {
    const GpuProfile gpu = system_machine().profile(device);
    gpus.push_back(fmt::format("{}: {} ({})", device, gpu.name, gpu.description()));
  }
  return join(gpus, "; ");
}

// NVRTC can load and still fail to compile, as when its library of built-ins is missing. Or it may be
// too new for the driver, which then refuses its kernels.
std::string describe_compiler() {
  const char* source =
      "struct Params { int* out; };\nextern \"C\" __global__ void probe(Params params) { *params.out = 1; "
      "}\n";
  const Kernel probe =
      compile({"probe", source, has_gpu() ? system_machine().arch(0) : Arch::sm90a, sizeof(int*)}).kernel;
  if (has_gpu()) system_machine().load(probe, {.table = {.bytes = sizeof(int*)}, .shape = {.threads = 1}}, 0);
  return probe.compiler;
}

bool can_store_in(llvm::StringRef folder) {
  while (!folder.empty() && !llvm::sys::fs::exists(folder)) folder = llvm::sys::path::parent_path(folder);
  if (folder.empty()) folder = ".";
  return llvm::sys::fs::is_directory(folder) && llvm::sys::fs::can_write(folder);
}

std::string describe_cache(const Session& session) {
  const std::string& folder = SessionAccess::store(session).folder();
  if (folder.empty()) fail(ErrorCode::storage, "there is no home folder; set KILN_CACHE_DIR or give --cache");
  // Listing would set a damaged file aside.
  if (const std::vector<std::string> damage = session.verify().damage; !damage.empty())
    fail(ErrorCode::storage, "{}{}", damage.front(),
         damage.size() > 1 ? "; `kiln verify` lists the rest" : "");
  std::int64_t plans = 0;
  std::int64_t stale = 0;
  session.list([&](const PlanInfo& plan) {
    ++plans;
    stale += plan.stale ? 1 : 0;
  });
  const bool writable = can_store_in(folder);
  if (!writable && plans == 0) fail(ErrorCode::storage, "{} holds no plans, and cannot be written", folder);
  return fmt::format("{}: {}, {} stale{}", folder, counted(plans, "plan"), stale,
                     writable ? "" : ", read-only");
}

}  // namespace

ExitStatus doctor(const Invocation& invocation) {
  Flags flags;
  flags.parse(invocation, {});
  const Session session = flags.open_session();
  const Finding compiler = examine("nvrtc", describe_compiler);
  const Finding cache = examine("cache", [&] { return describe_cache(session); });
  std::vector<Finding> findings{{"kiln", true, fmt::format("{}, build {}", version(), build_digest())},
                                examine("driver", describe_driver),
                                examine("gpu", describe_gpus),
                                compiler,
                                cache};
  const Finding remote =
      examine("remote", [&] { return SessionAccess::store(session).check_remote().value_or(""); });
  if (!remote.detail.empty()) findings.push_back(remote);
  if (flags.json()) {
    print_json(findings);
  } else {
    Table rows;
    for (const Finding& finding : findings)
      rows.push_back({finding.topic, finding.ok ? "ok" : "no", finding.detail});
    print_table(std::move(rows));
  }
  // A machine that only warms a cache needs no GPU.
  return compiler.ok && cache.ok && remote.ok ? done : failed;
}

}  // namespace kiln::cli
