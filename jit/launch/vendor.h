// A product that cuBLASLt computes in place of a kernel of Kiln's.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "jit/launch/driver.h"

namespace kiln {

// The settings that make up one of cuBLASLt's algorithms, in the order of its ALGO_CONFIG attributes.
inline constexpr std::array<std::string_view, 9> algorithm_settings{
    "algorithm", "tile", "split", "reduction", "swizzle", "option", "stages", "instruction", "cluster"};
using AlgorithmSettings = std::array<std::int32_t, algorithm_settings.size()>;

// The parameters of a cublaslt step, which its table fills as it would a kernel's. In the library's
// column-major terms: d[m, n] = op(a)[m, k] * op(b)[k, n] + bias[m], where bias may be null.
struct VendorCall {
  const void *a, *b, *bias;
  void *d, *workspace;
  std::int64_t lda, ldb, ldd;
  std::int32_t m, n, k;
  std::int32_t transpose_a, transpose_b;
  std::int32_t operand_dtype, result_dtype;  // each a DType
  std::int32_t workspace_bytes;
  std::int32_t version;  // of the library that the algorithm belongs to
  AlgorithmSettings algorithm;
};

struct VendorAlgorithm {
  AlgorithmSettings settings;
  std::int64_t workspace_bytes;
};

// Safe to share between threads. Its calls work on the thread's device, and throw Error (device).
class Vendor {
 public:
  virtual ~Vendor() = default;

  // 130100 for 13.1.0.
  virtual int version() const = 0;
  // What the library's own rule would try for this call, best first.
  virtual std::vector<VendorAlgorithm> suggest(const VendorCall& call, int most) const = 0;
  // At sizes that the call's algorithm cannot serve, the library's first suggestion runs.
  virtual void multiply(const VendorCall& call, CUstream stream) const = 0;
};

}  // namespace kiln
