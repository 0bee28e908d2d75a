// The launches behind kiln.torch. Each reads the real layout of its tensors and runs the graph for it.
#pragma once

#include <nanobind/stl/tuple.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "api/python/native/torch_host.h"

namespace kiln::python {

// A pointwise op, which Python has checked.
using Activation = std::optional<std::string>;

// The whole of an eager call of kiln.torch.linear, or with `w_up` of gated_linear. Returns None, having done
// nothing, if the call needs the dispatcher, a copy or an error message, and NotImplemented if it needs
// autograd.
nb::object try_linear(TorchHost& host, nb::handle x, nb::handle w, nb::handle w_up, nb::handle bias,
                      const Activation& activation, nb::handle residual, nb::handle out, nb::handle constant);

// These take tensors that Python has checked, and fresh results.
void linear(TorchHost& host, nb::handle x, nb::handle w, nb::handle w_up, nb::handle bias,
            const Activation& activation, nb::handle residual, bool constant, nb::handle y,
            nb::handle preactivation, nb::handle up);
void weight_gradient(TorchHost& host, nb::handle dy, nb::handle x, nb::handle dw);

// The names of the recipes of x and w.
using Recipes = std::tuple<std::optional<std::string>, std::optional<std::string>>;

// With `offsets`, grouped_linear. Does nothing if there is an ops::straddling_recipe, and returns that.
std::optional<std::string_view> scaled_linear(TorchHost& host, nb::handle x, nb::handle w,
                                              const nb::list& x_scales, const nb::list& w_scales,
                                              const Recipes& recipes, nb::handle bias, nb::handle offsets,
                                              const Activation& activation, bool gated, nb::handle y);
void grouped_gradient(TorchHost& host, nb::handle dy_transposed, nb::handle x, nb::handle offsets,
                      nb::handle dw);
void quantize(TorchHost& host, nb::handle x, const std::vector<std::int64_t>& block, nb::handle data,
              nb::handle scales);

// causal, the window's two sides, scale, softcap, lse_base2, chunk and dropout.
using AttentionSettings = std::tuple<std::optional<std::string>, std::int64_t, std::int64_t,
                                     std::optional<double>, double, bool, std::int64_t, double>;

// `inputs` and `results` have a tensor or None for each input and each output of ops::Attention.
// Returns false, having done nothing, if the first result is the caller's and the kernels cannot write it.
bool attention(TorchHost& host, const nb::list& inputs, const AttentionSettings& settings,
               const nb::list& results, bool callers_out);
// `gradients` are fresh. They have one for the sinks only if there are any, and then may have one for the
// bias.
void attention_backward(TorchHost& host, const nb::list& inputs, const AttentionSettings& settings,
                        nb::handle o, nb::handle d_o, nb::handle lse, bool deterministic,
                        const nb::list& gradients);
void merge_attention(TorchHost& host, nb::handle o_a, nb::handle lse_a, nb::handle o_b, nb::handle lse_b,
                     bool lse_base2, nb::handle o, nb::handle lse);

}  // namespace kiln::python
