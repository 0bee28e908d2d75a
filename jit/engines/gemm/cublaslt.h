// Names an algorithm of cuBLASLt as a plan.
#pragma once

#include "jit/engines/engine.h"
#include "jit/launch/vendor.h"

namespace kiln {

namespace engines {
extern const Engine cublaslt;
}  // namespace engines

struct CublasLtKnobs : Knobs {
  static constexpr const Engine& engine = engines::cublaslt;

  int version = 0;
  int workspace = 32;  // in MiB, as NVIDIA advises for Hopper
  int algorithm = 0, tile = 0, split = 0, reduction = 0, swizzle = 0, option = 0, stages = 0, instruction = 0,
      cluster = 0;
};

Choice cublaslt_choice(int version, const VendorAlgorithm& algorithm);

}  // namespace kiln
