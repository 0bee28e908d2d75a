// Which engines the ranking may choose from.
#pragma once

namespace kiln {

enum class Mode {
  own,       // the fastest of Kiln's kernels
  best,      // also a vendor's library, where it was timed faster or Kiln's kernels were never timed
  fallback,  // the most general engine, which is the quickest to build
};

}  // namespace kiln
