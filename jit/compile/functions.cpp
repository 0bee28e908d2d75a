// Renders the code around users' device functions, and finds out what is wrong with them.
#include "jit/compile/functions.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <map>

#include "jit/compile/toolchain.h"
#include "jit/support/format.h"

namespace kiln {
namespace {

constexpr std::string_view probe_entry = "kiln_probe";

std::string parameters_of(const CalledFunction& function) {
  return join(std::vector<std::string_view>(function.operands, "float"));
}

// An epilogue repeats a function for up to 128 accumulators. Above this size of its probe, which is about 200
// instructions, that takes minutes to compile, and overflows the instruction cache.
constexpr std::size_t most_inlined_cubin_bytes = 6 << 10;

std::string entry_signature(const CalledFunction& function) {
  return fmt::format("{} float {}(kiln_operands kiln_x)",
                     function.is_heavy ? "__noinline__" : "__forceinline__", entry_of(function));
}

// An #undef for the word after each "#define". One too many, from a comment say, does no harm, unless it is
// the compiler's: portable code defines __device__ and the like in a branch that is not taken.
std::string undo_macros(llvm::StringRef source) {
  std::string lines;
  for (llvm::StringRef rest : llvm::split(source, '#')) {
    rest = rest.ltrim(" \t");
    if (!rest.consume_front("define")) continue;
    const std::string_view name =
        rest.ltrim(" \t").take_while([](char letter) { return llvm::isAlnum(letter) || letter == '_'; });
    if (!name.empty() && !llvm::isDigit(name.front()) && !name.starts_with("__"))
      lines += fmt::format("#undef {}\n", name);
  }
  return lines;
}

// The user's text in a namespace of its own, with its own line numbers, and with its macros ending where it
// does. The blank line ends a last line that has no newline, or that ends in a backslash.
std::string enclose(const DeviceFunction& function) {
  llvm::StringRef source = function.source;
  source.consume_front("\xef\xbb\xbf");  // a byte order mark
  return fmt::format("namespace kiln_source_{0} {{\n#line 1 \"{0}\"\n{1}\n\n}}\n{2}", function.name,
                     std::string_view(source), undo_macros(source));
}

// `owner` names the function whose source was pasted.
std::string define_entry(const CalledFunction& function, std::string_view owner) {
  std::string text = fmt::format("#line 1 \"the call of {}\"\n", function.name);
  std::string callee = function.name;
  if (function.source.empty()) {
    text += fmt::format("extern \"C\" float {}({});\n", callee, parameters_of(function));
  } else {
    callee = fmt::format("kiln_source_{}::{}", owner, function.name);
    text += fmt::format("static_assert(sizeof(static_cast<float (*)({})>({})) > 0);\n",
                        parameters_of(function), callee);
  }
  std::string operands;
  for (std::size_t i = 0; i < function.operands; ++i)
    operands += fmt::format("{}kiln_x.at[{}]", i > 0 ? ", " : "", i);
  return text + fmt::format("{} {{ return {}({}); }}\n", entry_signature(function), callee, operands);
}

// A kernel that only calls the functions.
ToolResult compile_probe(const std::vector<CalledFunction>& functions, Arch arch) {
  const std::string calls = join(functions, " + ", [](const auto& each) { return entry_of(each) + "(*x)"; });
  const std::string kernel = fmt::format(
      "extern \"C\" __global__ void {}(kiln_operands* x) {{ x->at[0] = {}; }}\n", probe_entry, calls);
  return run_nvrtc("probe.cu", with_functions(kernel, functions), arch,
                   modules_of(functions).empty() ? CompileTo::cubin : CompileTo::lto_ir);
}

ToolResult link_probe(const ToolResult& probe, const std::vector<CalledFunction>& functions, Arch arch,
                      LinkTo output) {
  std::vector<std::string_view> modules = modules_of(functions);
  if (probe.code.empty() || modules.empty()) return probe;
  modules.push_back(probe.code);
  return link_modules(modules, probe_entry, arch, output);
}

// Each check returns the size of the function's probe.
std::size_t check_source(const CalledFunction& function, Arch arch) {
  const ToolResult probe = compile_probe({function}, arch);
  if (!probe.code.empty()) return probe.code.size();
  const ToolResult alone = run_nvrtc("probe.cu", enclose(function), arch, CompileTo::cubin);
  if (alone.code.empty()) {
    throw FunctionError(fmt::format("the function {} does not compile for {}:\n{}", function.name,
                                    arch_name(arch), alone.log));
  }
  throw FunctionError(fmt::format("the source of the function {0} must define `float {0}({1})`:\n{2}",
                                  function.name, parameters_of(function), probe.log));
}

std::size_t check_lto_ir(const CalledFunction& function, Arch arch) {
  const std::string rule =
      fmt::format("must define `extern \"C\" __device__ float {}({})`, not inline or static", function.name,
                  parameters_of(function));
  const ToolResult probe = compile_probe({function}, arch);
  const ToolResult linked = link_probe(probe, {function}, arch, LinkTo::cubin);
  if (linked.code.empty()) {
    throw FunctionError(fmt::format("the function {} does not link for {}; its LTO-IR {}:\n{}", function.name,
                                    arch_name(arch), rule, linked.log));
  }
  // A wrong signature links too, and the optimiser then drops, invents or reinterprets operands. Before it
  // has run, such a call goes through a pointer, with a prototype, and a right one goes by name.
  const std::string ptx = link_probe(probe, {function}, arch, LinkTo::unoptimised_ptx).code;
  const std::size_t first = ptx.find(fmt::format(".entry {}(", probe_entry));
  if (ptx.find(".callprototype", first) < ptx.find("\n}", first)) {
    throw FunctionError(
        fmt::format("the function {} has the wrong signature: its LTO-IR {}", function.name, rule));
  }
  return linked.code.size();
}

}  // namespace

std::string entry_of(const DeviceFunction& function) { return "kiln_call_" + function.name; }

std::vector<CalledFunction> functions_called_by(std::string_view text,
                                                std::vector<CalledFunction> functions) {
  std::erase_if(functions, [&](const CalledFunction& function) {
    return text.find(entry_of(function) + "(") == std::string_view::npos;
  });
  return functions;
}

std::string with_functions(const std::string& text, const std::vector<CalledFunction>& functions) {
  if (functions.empty()) return text;
  std::string declarations =
      fmt::format("struct kiln_operands {{ float at[{}]; }};\n", max_function_operands);
  std::string definitions;
  std::map<std::string_view, std::string_view> owners;  // functions of one source share it
  for (const CalledFunction& function : functions) {
    declarations += entry_signature(function) + ";\n";
    const auto [owner, is_new] = owners.emplace(function.source, function.name);
    if (is_new && !function.source.empty()) definitions += enclose(function);
    definitions += define_entry(function, owner->second);
  }
  return declarations + text + definitions;
}

std::vector<std::string_view> modules_of(const std::vector<CalledFunction>& functions) {
  std::vector<std::string_view> modules;
  for (const CalledFunction& function : functions) {
    if (function.lto_ir.empty() || std::count(modules.begin(), modules.end(), function.lto_ir) > 0) continue;
    modules.push_back(function.lto_ir);
    try {
      system_linker();
    } catch (const Error& error) {
      throw FunctionError(fmt::format("the function {} is LTO-IR, and {}", function.name, error.what()));
    }
  }
  return modules;
}

std::vector<CalledFunction> probe_functions(std::vector<CalledFunction> functions, Arch arch) {
  for (CalledFunction& function : functions)
    function.is_heavy =
        (function.source.empty() ? check_lto_ir : check_source)(function, arch) > most_inlined_cubin_bytes;
  if (functions.size() < 2) return functions;
  const ToolResult together = link_probe(compile_probe(functions, arch), functions, arch, LinkTo::cubin);
  if (together.code.empty()) {
    throw FunctionError(fmt::format("the functions {} clash with each other; make their helpers static:\n{}",
                                    join(functions, ", ", [](const auto& each) { return each.name; }),
                                    together.log));
  }
  return functions;
}

}  // namespace kiln
