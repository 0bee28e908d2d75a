// Declares one kernel. Each parameter is declared once, and yields both a field of the rendered struct and a
// slot of the table, so that the two cannot drift.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jit/fusion/group.h"
#include "jit/launch/variant.h"

namespace kiln {

// Its type in ptx/types.cuh.
inline std::string_view device_type(DType dtype) {
  return dtype == DType::boolean ? "boolean" : dtype_name(dtype);
}

class KernelBuilder {
 public:
  // `header` defines the class template `kernel`, whose run() takes the parameters.
  KernelBuilder(std::string_view header, std::string_view kernel) : header_(header), kernel_(kernel) {}
  // One whose blocks make one short pass over memory, and so occupy no SM for long. A cap on SMs does not
  // bound it.
  static KernelBuilder single_pass(std::string_view header, std::string_view kernel, const Expr& blocks,
                                   int threads);

  // Parameters. Each returns the expression that reads it in device code.
  std::string address(std::string_view name, DType dtype, const Location& location);
  std::string tensor_map(std::string_view name, const Location& location, TensorMapRecipe recipe);
  std::string size(std::string_view name, const Expr& value);
  std::string stride(std::string_view name, const Expr& value);
  std::string scalar(std::string_view name, float value);
  // A broadcast or unit stride as a literal, and any other as a parameter.
  std::string stride_or_literal(std::string_view name, const Expr& value);

  // Members of the Config struct.
  void constant(std::string_view name, int value);
  void constants(List<std::pair<std::string_view, int>> settings);
  void flag(std::string_view name, bool value);
  void type(std::string_view name, std::string_view spelling);
  void member(std::string_view code);

  // Code that comes before the Config struct.
  void preamble(std::string_view code);

  LaunchShape shape;
  int resident_blocks = 1;           // per SM; limits the registers of a thread
  bool needs_family_target = false;  // see family_target

  bool is_single_pass() const { return is_single_pass_; }
  std::string entry() const;
  ParamTable table() const;
  std::string source() const;

 private:
  struct Field {
    std::string type;
    Slot slot;
  };
  std::string declare(std::string type, Slot slot);
  std::vector<Field> laid_out() const;

  std::string header_;
  std::string kernel_;
  bool is_single_pass_ = false;
  std::vector<Field> fields_;
  std::string members_;
  std::string preamble_;
};

}  // namespace kiln
