// Runs NVRTC on one kernel, and reads its report.
#include "jit/compile/compiler.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "jit/compile/cubin.h"
#include "jit/compile/includes.h"
#include "jit/compile/nvrtc.h"
#include "jit/support/fail.h"

namespace kiln {
namespace {

std::vector<std::string> compiler_options(Arch arch) {
  std::vector<std::string> options{fmt::format("--gpu-architecture={}", arch_name(arch)), "-std=c++20",
                                   "-default-device", "--ptxas-options=-v"};
  const std::pair version(system_nvrtc().major, system_nvrtc().minor);
  // Leaves out textures and the device runtime, which no kernel uses and each compile would parse.
  if (version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // From 12.9 NVRTC has a cache of its own, for which it would start the driver.
  if (version >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

class Program {
 public:
  Program(const KernelSource& source, const std::vector<EmbeddedHeader>& headers) {
    std::vector<const char*> texts, paths;
    for (const EmbeddedHeader& header : headers) {
      texts.push_back(header.text);
      paths.push_back(header.path);
    }
    check(nvrtc_.create_program(&handle_, source.text.c_str(), (source.entry + ".cu").c_str(),
                                static_cast<int>(headers.size()), texts.data(), paths.data()));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { nvrtc_.destroy_program(&handle_); }

  nvrtcResult compile(const std::vector<std::string>& options) {
    std::vector<const char*> words(options.size());
    std::transform(options.begin(), options.end(), words.begin(), [](auto& word) { return word.c_str(); });
    return nvrtc_.compile_program(handle_, static_cast<int>(words.size()), words.data());
  }

  std::string log() const {
    std::string text = fetch(nvrtc_.log_size, nvrtc_.log);
    return text.erase(text.find_last_not_of(std::string_view("\n\0", 2)) + 1);
  }
  std::string cubin() const { return fetch(nvrtc_.cubin_size, nvrtc_.cubin); }

 private:
  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(ErrorCode::compiler, "NVRTC failed: {}", nvrtc_.error_string(result));
  }

  std::string fetch(decltype(Nvrtc::log_size) get_size, decltype(Nvrtc::log) get_bytes) const {
    std::size_t size = 0;
    check(get_size(handle_, &size));
    std::string bytes(size, '\0');
    check(get_bytes(handle_, bytes.data()));
    return bytes;
  }

  const Nvrtc& nvrtc_ = system_nvrtc();
  nvrtcProgram handle_ = nullptr;
};

// The number just before `unit`, as in "Used 168 registers"; 0 if the line has none.
int quantity(std::string_view line, std::string_view unit) {
  const std::size_t end = line.find(unit);
  if (end == std::string_view::npos) return 0;
  const std::string_view digits = line.substr(0, end);
  int number = 0;
  std::from_chars(digits.data() + (digits.rfind(' ') + 1), digits.data() + end, number);
  return number;
}

void read_report(const std::string& log, Compilation& result) {
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    const auto says = [&](std::string_view words) { return line.find(words) != std::string::npos; };
    // ptxas reports a serialised wgmma or a dropped setmaxnreg as "info", with a code.
    if (says(": warning") || line.starts_with("ptxas warning") || says("(C75") || says("Performance Loss")) {
      result.warnings.push_back(line);
      continue;
    }
    result.kernel.registers = std::max(result.kernel.registers, quantity(line, " registers"));
    result.kernel.spill_bytes += quantity(line, " bytes spill stores");
  }
}

void check_entry(const KernelSource& source, const std::string& log, std::string_view cubin) {
  const bool names_entries = log.find("entry function '") != std::string::npos;
  if (names_entries && log.find(fmt::format("entry function '{}'", source.entry)) == std::string::npos) {
    fail(ErrorCode::compiler, "the source has no extern \"C\" kernel named {}", source.entry);
  }
  const auto sizes = parameter_sizes(cubin, source.entry);
  if (sizes && *sizes != std::vector{source.param_bytes}) {
    fail(ErrorCode::compiler, "{} takes parameters of {} bytes, but its table describes one struct of {}",
         source.entry, join(*sizes, " + "), source.param_bytes);
  }
}

}  // namespace

std::string compiler_version() {
  return fmt::format("NVRTC {}.{}", system_nvrtc().major, system_nvrtc().minor);
}

Key kernel_key(const KernelSource& source, std::span<const EmbeddedHeader> headers) {
  const std::string included = join(included_headers(source.text, headers), " ", [](const auto& header) {
    return hash_fields({header.path, header.text}).hex();
  });
  return hash_fields(
      {source.entry, source.text, included, join(compiler_options(source.arch), " "), compiler_version()});
}

Compilation compile(const KernelSource& source, std::span<const EmbeddedHeader> headers) {
  Program program(source, included_headers(source.text, headers));
  const nvrtcResult status = program.compile(compiler_options(source.arch));
  const std::string log = program.log();
  if (status != NVRTC_SUCCESS) {
    fail(ErrorCode::compiler, "{} could not compile {} for {} ({}):\n{}", compiler_version(), source.entry,
         arch_name(source.arch), system_nvrtc().error_string(status), log);
  }
  Compilation result{.kernel = {.key = kernel_key(source, headers),
                                .entry = source.entry,
                                .source = source.text,
                                .compiler = compiler_version(),
                                .cubin = program.cubin()}};
  read_report(log, result);
  check_entry(source, log, result.kernel.cubin);
  return result;
}

}  // namespace kiln
