// Reads and writes the definitions of device functions. LTO-IR is written in hexadecimal.
#include "jit/graph/function_json.h"

#include <llvm/ADT/StringExtras.h>

#include "jit/graph/function.h"
#include "jit/support/file.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

std::string read_named_file(const JsonField& field, const std::optional<std::string>& graph_path) {
  const std::string& name = field.string();
  if (!graph_path) field.refuse("only a graph that is read from a file may name files; give the code inline");
  const std::string folder = name.starts_with('/') ? "" : graph_path->substr(0, graph_path->rfind('/') + 1);
  return field.attempt([&] { return read_file(folder + name, max_function_bytes); });
}

DeviceFunction read_function(const std::string& name, const JsonField& entry,
                             const std::optional<std::string>& graph_path) {
  const std::vector<std::string_view> forms{"source", "source_file", "lto_ir", "lto_ir_file"};
  entry.allow_keys(forms);
  const auto members = entry.members();
  if (members.size() != 1) entry.refuse("expected exactly one of {}", join(forms));
  const auto& [form, field] = members.front();

  DeviceFunction function{name};
  std::string& code = form.starts_with("source") ? function.source : function.lto_ir;
  if (form.ends_with("_file")) {
    code = read_named_file(field, graph_path);
  } else if (form == "source") {
    code = field.string();
  } else if (field.string().size() % 2 != 0 || !llvm::tryGetFromHex(field.string(), code)) {
    field.refuse("expected two hexadecimal digits for each byte");
  }
  if (code.size() > max_function_bytes)
    field.refuse("it is over the limit of {} KiB", max_function_bytes >> 10);
  return function;
}

// As quote() does, but with line ends that a person can read.
std::string quote_lines(llvm::StringRef text) {
  const std::string lines = join(llvm::split(text, '\n'), "\\n", [](llvm::StringRef line) {
    const std::string quoted = quote(line);
    return quoted.substr(1, quoted.size() - 2);
  });
  return '"' + lines + '"';
}

}  // namespace

std::vector<DeviceFunction> read_functions(const JsonField& functions,
                                           const std::optional<std::string>& path) {
  const auto entries = functions.members();
  if (entries.size() > max_functions) functions.refuse("a graph has at most {}", max_functions);
  std::vector<DeviceFunction> result;
  result.reserve(entries.size());
  for (const auto& [name, entry] : entries) result.push_back(read_function(name, entry, path));
  return result;
}

std::vector<std::string> write_functions(const Dataflow& graph) {
  std::vector<std::string> entries;
  for (const CalledFunction& function : called_functions(graph)) {
    const std::string code = function.lto_ir.empty()
                                 ? fmt::format("\"source\": {}", quote_lines(function.source))
                                 : fmt::format("\"lto_ir\": \"{}\"", llvm::toHex(function.lto_ir, true));
    entries.push_back(fmt::format("{}: {{{}}}", quote(function.name), code));
  }
  return entries;
}

}  // namespace kiln
