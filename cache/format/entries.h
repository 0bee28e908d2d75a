// Moving entries of any kind between caches and bundles. Every function runs inside its caller's transaction.
#pragma once

#include <variant>
#include <vector>

#include "cache/local/rows.h"

namespace kiln {

using Entry = std::variant<StoredPlan, Kernel, StoredTiming, Pin>;

// A few entries. To read a whole file in constant memory, start with `Cursor{}`, and follow `next`.
struct Page {
  struct Cursor {
    enum Table { plans, timings, pins } table = plans;
    std::int64_t after = 0;  // a row's number
  };

  std::vector<Entry> whole;  // kernels come inside their plans
  std::vector<DamagedEntry> damage;
  std::optional<Cursor> next;
};
Page read_page(sql::Connection& connection, Page::Cursor cursor);

// Writes the entry, unless the file has a later form of the same timing or pin.
void merge(sql::Connection& connection, const Entry& entry);

// Throws sql::Failure if an index or a page is damaged, which no row's checksum shows.
void check_structure(sql::Connection& connection);

}  // namespace kiln
