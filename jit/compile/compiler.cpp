// Compiles one kernel, links it if it calls LTO-IR, and reads the report.
#include "jit/compile/compiler.h"
#include <algorithm>
#include <charconv>
#include <span>
#include <sstream>
#include <string_view>
#include <vector>
#include "jit/compile/cubin.h"
#include "jit/compile/functions.h"
#include "jit/compile/toolchain.h"
#include "jit/support/fail.h"
#include "kernel_src/embedded.h"

namespace kiln {

namespace {

void collect(std::string_view text, std::span<const EmbeddedHeader> headers,
             std::vector<EmbeddedHeader>& found) {
  constexpr std::string_view directive = "#include \"";
  for (std::size_t at = text.find(directive); at != std::string_view::npos; at = text.find(directive)) {
    text.remove_prefix(at + directive.size());
    const std::string_view path = text.substr(0, text.find('"'));
    const auto is_named = [&](const EmbeddedHeader& header) { return header.path == path; };
    const auto header = std::find_if(headers.begin(), headers.end(), is_named);
    if (header == headers.end() || std::any_of(found.begin(), found.end(), is_named)) continue;
    found.push_back(*header);
    collect(header->text, headers, found);
  }
}

// Those of `headers` that `source` names in an #include "path", at any depth, each once. The compiler is
// given these alone, so a header that this misses fails to compile and cannot slip past a kernel's key.
std::vector<EmbeddedHeader> included_headers(std::string_view source,
                                             std::span<const EmbeddedHeader> headers) {
  std::vector<EmbeddedHeader> found;
  collect(source, headers, found);
  return found;
}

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
    // An array that is indexed at run time leaves the registers too, though ptxas calls that no spill.
    result.kernel.spill_bytes +=
        std::max(quantity(line, " bytes spill stores"), quantity(line, " bytes stack frame"));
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

CompileTo output_for(const std::vector<std::string_view>& modules) {
  return modules.empty() ? CompileTo::cubin : CompileTo::lto_ir;
}

std::string tools_for(const std::vector<std::string_view>& modules) {
  return modules.empty() ? compiler_version() : compiler_version() + ", " + system_linker().name;
}

}  // namespace

std::string compiler_version() { return system_nvrtc().name; }

Key kernel_key(const KernelSource& source, std::span<const EmbeddedHeader> headers) {
  const std::string included = join(included_headers(source.text, headers), " ", [](const auto& header) {
    return hash_fields({header.path, header.text}).hex();
  });
  const std::vector<std::string_view> modules = modules_of(source.functions);
  const std::string linked =
      join(modules, "", [](std::string_view module) { return hash_fields({module}).hex(); });
  return hash_fields({source.entry, with_functions(source.text, source.functions), included + linked,
                      join(compiler_options(source.arch, output_for(modules)), " "), tools_for(modules)});
}

Compilation compile(const KernelSource& source, std::span<const EmbeddedHeader> headers) {
  const std::vector<CalledFunction> functions = probe_functions(source.functions, source.arch);
  std::vector<std::string_view> modules = modules_of(source.functions);
  Compilation result{.kernel = {.key = kernel_key(source, headers),
                                .entry = source.entry,
                                .source = with_functions(source.text, functions),
                                .compiler = tools_for(modules)}};
  auto [log, code] = run_nvrtc(source.entry + ".cu", result.kernel.source, source.arch, output_for(modules),
                               included_headers(source.text, headers));
  if (code.empty()) {
    fail(ErrorCode::compiler, "{} could not compile {} for {}:\n{}", compiler_version(), source.entry,
         arch_name(source.arch), log);
  }
  if (!modules.empty()) {
    modules.push_back(code);
    ToolResult linked = link_modules(modules, source.entry, source.arch, LinkTo::cubin);
    if (linked.code.empty())
      fail(ErrorCode::compiler, "could not link {} for {}:\n{}", source.entry, arch_name(source.arch),
           linked.log);
    log += '\n' + linked.log;
    code = std::move(linked.code);
  }
  result.kernel.cubin = std::move(code);
  read_report(log, result);
  check_entry(source, log, result.kernel.cubin);
  return result;
}

}  // namespace kiln
