// What the store's tests share.
#pragma once

#include "test/support/child.h"
#include "test/support/sample_plans.h"
#include "test/support/scratch_cache.h"
