// A parameter type that accepts a braced list, a vector, an array or a span, and allocates nothing.
#pragma once

#include <initializer_list>
#include <span>

namespace kiln {

// It only refers to the elements, so use it for parameters and never keep one.
template <class T>
class List : public std::span<const T> {
 public:
  using std::span<const T>::span;
  constexpr List() = default;
  constexpr List(std::span<const T> items) : std::span<const T>(items) {}
  constexpr List(std::initializer_list<T> items) : std::span<const T>(items.begin(), items.size()) {}
};

}  // namespace kiln
