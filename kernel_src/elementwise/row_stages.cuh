// The row kernel's pipeline: cp.async brings a block's next rows to shared memory while it reduces this one.
// A thread copies the strips that it will read itself, so no barrier is needed.
//
//   int stages, staged_inputs;
//   int staged_index[];  // an input's place among the staged ones, or -1. Each has 16 bytes in a strip
#pragma once

#include "ptx/global.cuh"
#include "ptx/shared.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config>
class RowStages {
 public:
  static constexpr int slots = Config::stages * Config::staged_inputs * Config::strips * Config::threads;

  explicit RowStages(float4* storage) : own_(storage + threadIdx.x) {}

  void copy(int /*input*/, int /*strip*/, const auto& /*view*/, int /*row*/, int /*column*/) const {}
  template <class Element>
  void copy(int input, int strip, const View<Element, 8>& view, int row, int column) const {
    if (is_staged(input))
      cp_async_or_zero(shared_address(slot(input, strip)), view.template nearest<8>(row, column), true);
  }

  // Ends the copies of one stage, and moves to the next.
  void commit() {
    cp_async_commit();
    stage_ = stage_ + 1 < Config::stages ? stage_ + 1 : 0;
  }

  static void wait() { cp_async_wait<Config::stages - 1>(); }

  auto load(int /*input*/, int /*strip*/, const auto& view, int row, int column) const {
    return view.template load<Config::width>(row, column);
  }
  template <class Element>
  auto load(int input, int strip, const View<Element, 8>& view, int row, int column) const {
    if constexpr (Config::stages > 0) {
      if (is_staged(input))
        return View<Element, 8>{reinterpret_cast<Element*>(slot(input, strip)), 0, 1, 1, 8}.template load<8>(
            0, 0);
    }
    return view.template load<Config::width>(row, column);
  }

 private:
  static bool is_staged(int input) { return Config::staged_index[input] >= 0; }

  float4* slot(int input, int strip) const {
    return own_ + ((stage_ * Config::staged_inputs + Config::staged_index[input]) * Config::strips + strip) *
                      Config::threads;
  }

  float4* own_;
  int stage_ = 0;
};

}  // namespace kiln
