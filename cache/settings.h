// The store's settings from the environment.
#pragma once

#include "cache/store.h"

namespace kiln {

// Fills all that is empty but `shared`, which may stay so. Throws Error (invalid_argument).
StoreOptions with_environment(StoreOptions options);

}  // namespace kiln
