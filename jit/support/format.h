// Text formatting.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace kiln {

// The items with `separator` between them, each as `show` gives it.
template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, Show show) {
  std::string text;
  std::string_view gap;
  for (const auto& item : items) {
    text += fmt::format("{}{}", gap, show(item));
    gap = separator;
  }
  return text;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return item; });
}

}  // namespace kiln
