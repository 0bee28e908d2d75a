// The tables of kiln.db, and how a file of an older format is brought up to date.
#pragma once

#include <span>

#include "cache/local/sqlite.h"

namespace kiln {

// Script i takes a file from format i to format i + 1. An empty file has format 0.
using Migrations = std::span<const char* const>;

Migrations store_migrations();

// Both have the same tables. Their marks differ, so that Kiln never writes to a bundle.
enum class FileKind { cache, bundle };

// Both need a transaction. They throw sql::Failure for another program's file, or one of a newer format.
int read_format(sql::Connection& connection, Migrations migrations, FileKind kind = FileKind::cache);
void migrate(sql::Connection& connection, Migrations migrations, FileKind kind = FileKind::cache);

}  // namespace kiln
