// Which engines the ranking may choose from.
#pragma once

namespace kiln {

enum class Mode {
  own,       // the fastest of Kiln's kernels
  best,      // as `own`, and also a vendor library where one was measured to be faster
  fallback,  // the most general engine, which is the quickest to build
};

}  // namespace kiln
