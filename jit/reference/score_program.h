// Turns attention's bias, score function and masks into the program that the reference interprets.
#pragma once

#include <functional>

#include "jit/reference/arrays.h"
#include "jit/reference/device/score_function.cuh"

namespace kiln::reference {

class LoadedScoreProgram {
 public:
  // `leaf_of` gives a value that reads no argument of the functions, in its own shape.
  LoadedScoreProgram(const Instance& instance, const Node& attention,
                     const std::function<ScoreLeaf(ValueId)>& leaf_of);

  bool is_empty() const { return is_empty_; }
  const ScoreProgram& program() const { return program_; }

 private:
  bool is_empty_;
  Memory steps_, leaves_;
  ScoreProgram program_{};
};

}  // namespace kiln::reference
