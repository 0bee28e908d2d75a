// Which keys a query sees, and which blocks of keys a tile of queries must visit. Compiles on the host too.
#pragma once

#include "tile/layout.cuh"

namespace kiln {

// The integers from `first` up to, but not including, `end`.
struct Interval {
  constexpr bool empty() const { return end <= first; }
  constexpr int size() const { return end - first; }
  constexpr bool contains(int index) const { return index >= first && index < end; }

  // One of `count` nearly equal pieces.
  constexpr Interval piece(int index, int count) const {
    const int length = (end - first) / count;
    const int longer = (end - first) % count;
    return {first + index * length + lesser(index, longer),
            first + (index + 1) * length + lesser(index + 1, longer)};
  }

  int first;
  int end;
};

// The engine keeps lengths and windows at or under this, so that their sums fit 32 bits. As a window, it is
// no bound at all.
constexpr int longest_sequence = 1 << 29;

// What a mask function leaves of some rows' columns.
struct MaskSpan {
  static constexpr MaskSpan of_no_rows() { return {{longest_sequence, 0}, {0, longest_sequence}}; }
  // A row sees `count` columns, from the first to the last of `seen`.
  static constexpr MaskSpan of_row(Interval seen, int count) {
    return {seen, count == seen.size() ? seen : Interval{0, 0}};
  }

  constexpr void add(const MaskSpan& other) {
    any = {lesser(any.first, other.any.first), greater(any.end, other.any.end)};
    all = {greater(all.first, other.all.first), lesser(all.end, other.all.end)};
  }

  template <int BlockColumns>
  constexpr Interval visible_blocks() const {
    return any.empty() ? Interval{0, 0}
                       : Interval{any.first / BlockColumns, divide_up(any.end, BlockColumns)};
  }
  template <int BlockColumns>
  constexpr Interval unmasked_blocks() const {
    return {divide_up(all.first, BlockColumns), all.end / BlockColumns};
  }

  Interval any;  // no row sees a column outside it
  Interval all;  // every row sees every column of it
};

// The mask of one sequence.
struct Mask {
  constexpr Interval visible(int query) const {
    return {greater(query + diagonal - left, 0), lesser(query + diagonal + right + 1, keys)};
  }

  // The blocks in which any of these queries sees a key.
  template <int BlockKeys>
  constexpr Interval visible_blocks(Interval queries) const {
    const Interval seen{visible(queries.first).first, visible(queries.end - 1).end};
    return seen.empty() ? Interval{0, 0} : Interval{seen.first / BlockKeys, divide_up(seen.end, BlockKeys)};
  }

  // The blocks in which all of them see every key, which need no masking.
  template <int BlockKeys>
  constexpr Interval unmasked_blocks(Interval queries) const {
    return {divide_up(visible(queries.end - 1).first, BlockKeys),
            greater(visible(queries.first).end, 0) / BlockKeys};
  }

  int keys;
  int diagonal;  // the key that lines up with query 0
  int left;
  int right;
};

}  // namespace kiln
