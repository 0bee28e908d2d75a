// Follows #include lines through the embedded headers.
#include "jit/compile/includes.h"

#include <algorithm>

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

}  // namespace

std::vector<EmbeddedHeader> included_headers(std::string_view source,
                                             std::span<const EmbeddedHeader> headers) {
  std::vector<EmbeddedHeader> found;
  collect(source, headers, found);
  return found;
}

}  // namespace kiln
