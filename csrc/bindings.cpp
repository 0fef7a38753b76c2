// The pybind11 module, and the registration of the tensor operators.
#include "multiplier/bindings.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/stable/library.h>

#include <type_traits>

#include "core/debug.h"
#include "cpu/compiled.h"
#include "cuda/compiled.h"
#include "multiplier/compiled.h"
#include "ops/block_scales.h"
#include "ops/ops.h"
#include "ops/run.h"
#include "ops/training.h"
#include "plan/bindings.h"

#ifndef APPROX_LINEAR_ARCHITECTURES
#define APPROX_LINEAR_ARCHITECTURES ""
#endif

// ops/ops.h, ops/training.h and ops/block_scales.h describe the arguments.
STABLE_TORCH_LIBRARY(approx_linear, library) {
  const std::string datapath =
      "Tensor data, str spec, int kernel, str accumulator, Tensor? adder, ScalarType dtype";
  const std::string after_x =
      "str x_format, Tensor w, Tensor? w_scale, Tensor? w_zero_point, str w_format, "
      "Tensor? bias, " +
      datapath;
  const std::string both =
      "Tensor x, Tensor x_scale, Tensor? x_zero_point, Tensor w, Tensor w_scale, "
      "Tensor? w_zero_point, str x_format, str w_format";
  const std::string contraction = "Tensor x, Tensor? x_scale, Tensor? x_zero_point, " + after_x;
  const std::string window =
      "int[] stride, int[] dilation, int[] padding_before, int[] padding_after, int groups, "
      "bool channels_last";
  const std::string operand = "Tensor values, Tensor scale, Tensor? zero_point, str format";
  const auto define = [&](const std::string& schema) { library.def(schema.c_str()); };
  define("linear(" + contraction + ") -> Tensor");
  define("linear_per_token(Tensor x, bool asymmetric, " + after_x + ") -> Tensor");
  define("conv2d(" + contraction + ", " + window + ") -> Tensor");
  define("fused(" + contraction + ", " + window +
         ", Tensor? w_terms, Tensor? residual, str activation, float[] numbers, bool keeps_values, "
         "Tensor? out_scale, Tensor? out_zero_point, str out_format, Tensor(a!) non_finite) -> "
         "Tensor[]");
  define("expand_weight(" + contraction + ", " + window + ") -> Tensor");
  define(
      "attention(Tensor q, Tensor? q_scale, Tensor? q_zero_point, str q_format, "
      "Tensor k, Tensor? k_scale, Tensor? k_zero_point, str k_format, "
      "Tensor v, Tensor? v_scale, Tensor? v_zero_point, str v_format, int[] asymmetric, "
      "Tensor? p_scale, str p_format, Tensor? mask, bool is_causal, float q_gain, "
      "Tensor qk_data, str qk_spec, Tensor pv_data, str pv_spec, ScalarType dtype) -> Tensor");
  define("ranges(Tensor values, int dims) -> Tensor");
  define("scales(Tensor values, int dims, str format, bool asymmetric) -> Tensor[]");
  define("follow_range(Tensor(a!) stored, int row, Tensor values, float momentum) -> ()");
  define("quantize(" + operand + ") -> Tensor");
  define("dequantize(Tensor(a!) out, " + operand + ", Tensor? map) -> ()");
  define("mask_clipped(Tensor(a!) grad, " + operand + ") -> ()");
  define("stack_terms(" + operand + ", Tensor maps, ScalarType dtype) -> Tensor");
  define("unstack_terms(Tensor stacked, " + operand + ", Tensor maps) -> Tensor");
  define(
      "lookup_gradient(Tensor grad, Tensor p, Tensor q, Tensor q_scale, Tensor? q_zero_point, "
      "Tensor table) -> Tensor");
  define(
      "fit_and_multiply(Tensor x, Tensor w, Tensor? bias, Tensor(a!)? ranges, float momentum, "
      "str x_format, bool x_asymmetric, bool x_per_row, "
      "str w_format, bool w_asymmetric, bool w_per_row, " +
      datapath + ", " + window + ") -> Tensor[]");
  define("dequantize_both(" + both + ", ScalarType dtype) -> Tensor[]");
  define("mask_both(" + both + ", Tensor(a!)? x_grad, Tensor(b!) w_grad) -> ()");
  define(
      "quantize_blocks(Tensor values, Tensor scale, Tensor? zero_point, str element, int block, "
      "str rule, bool asymmetric) -> Tensor[]");
  define("add_blocks(Tensor(a!) total, Tensor sums, Tensor x_scale, Tensor w_scale) -> ()");
  define(
      "block_linear(Tensor x, Tensor x_scale, Tensor? x_zero_point, str x_element, int x_block, "
      "Tensor w, Tensor w_scale, Tensor? w_zero_point, str w_element, int w_block, Tensor? bias, "
      "Tensor data, str spec, str kernel, ScalarType dtype) -> Tensor");
}

// One registration for every device, so that a device without kernels gets our own error.
STABLE_TORCH_LIBRARY_IMPL(approx_linear, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&approx::ops::linear));
  library.impl("linear_per_token", TORCH_BOX(&approx::ops::linear_per_token));
  library.impl("conv2d", TORCH_BOX(&approx::ops::conv2d));
  library.impl("fused", TORCH_BOX(&approx::ops::fused));
  library.impl("expand_weight", TORCH_BOX(&approx::ops::expand_weight));
  library.impl("attention", TORCH_BOX(&approx::ops::attention));
  library.impl("ranges", TORCH_BOX(&approx::ops::ranges));
  library.impl("scales", TORCH_BOX(&approx::ops::scales));
  library.impl("follow_range", TORCH_BOX(&approx::ops::follow_range));
  library.impl("quantize", TORCH_BOX(&approx::ops::quantize));
  library.impl("dequantize", TORCH_BOX(&approx::ops::dequantize));
  library.impl("mask_clipped", TORCH_BOX(&approx::ops::mask_clipped));
  library.impl("stack_terms", TORCH_BOX(&approx::ops::stack_terms));
  library.impl("unstack_terms", TORCH_BOX(&approx::ops::unstack_terms));
  library.impl("lookup_gradient", TORCH_BOX(&approx::ops::lookup_gradient));
  library.impl("fit_and_multiply", TORCH_BOX(&approx::ops::fit_and_multiply));
  library.impl("dequantize_both", TORCH_BOX(&approx::ops::dequantize_both));
  library.impl("mask_both", TORCH_BOX(&approx::ops::mask_both));
  library.impl("quantize_blocks", TORCH_BOX(&approx::ops::quantize_blocks));
  library.impl("add_blocks", TORCH_BOX(&approx::ops::add_blocks));
  library.impl("block_linear", TORCH_BOX(&approx::ops::block_linear));
}

namespace py = pybind11;
using py::literals::operator""_a;

namespace approx {
namespace {

template <class Operand, class Result>
py::array_t<Result> call_compiled(const Spec& spec,
                                  const py::array_t<Operand, py::array::c_style>& x,
                                  const py::array_t<Operand, py::array::c_style>& w) {
  constexpr bool kIsFloat = std::is_floating_point_v<Operand>;
  if (!spec.is_compiled() || spec.is_float() != kIsFloat || x.size() != w.size()) {
    reject("expected a compiled multiplier, and its operands in one length");
  }
  std::vector<Operand> xs(x.data(), x.data() + x.size()), ws(w.data(), w.data() + w.size());
  if constexpr (kIsFloat) {
    const FloatFormat format = spec.float_format();
    for (float& value : xs) value = format.round(value);
    for (float& value : ws) value = format.round(value);
  }
  py::array_t<Result> products(x.size());
  Result* out = products.mutable_data();
  {
    const py::gil_scoped_release release;
    cpu::call_compiled(spec, xs.data(), ws.data(), std::ssize(xs), out);
  }
  return products;
}

// Users' C functions, which each device loads in its own way.
void bind_compiled(py::module_& module) {
  module.def("function_kernels_source", &function_kernels_source);
  module.def("call_compiled_integer", &call_compiled<int32_t, int64_t>);
  module.def("call_compiled_float", &call_compiled<float, float>);
  module.def("load_compiled_cpu", &cpu::load_compiled);
#ifdef APPROX_LINEAR_WITH_CUDA
  module.def("load_compiled_cuda", &cuda::load_compiled);
  module.def("load_ordered_cuda",
             [](const Spec& spec, const std::string& accumulator, const std::string& image,
                const std::vector<std::string>& names) {
               cuda::load_ordered(spec, accumulator_from_text(accumulator), image, names);
             });
#endif
}

void bind_debugging(py::module_& module) {
  module.def("describe_device", &describe_device, "cuda_index"_a);
  module.def("last_choice", &last_choice);
  module.attr("CUDA_ARCHITECTURES") = APPROX_LINEAR_ARCHITECTURES;
  module.attr("COMPILER") = __VERSION__;
  module.def("set_debug", [](bool enabled) { debug_launches = enabled; }, "enabled"_a);
  const Limits none;
  module.def(
      "set_limits",
      [](Isa isa, int capability, int shared_bytes, int64_t scratch_bytes, unsigned plan_rank) {
        limits = {isa, capability, shared_bytes, scratch_bytes, static_cast<int>(plan_rank)};
      },
      "isa"_a = none.isa, "capability"_a = none.capability, "shared_bytes"_a = none.shared_bytes,
      "scratch_bytes"_a = none.scratch_bytes, "plan_rank"_a = none.plan_rank);
}

}  // namespace
}  // namespace approx

PYBIND11_MODULE(_C, module) {
  module.doc() = "The native core of approx_linear.";
  approx::bind_multipliers(module);
  approx::bind_compiled(module);
  approx::bind_plans(module);
  approx::bind_debugging(module);
  module.def("needs_int64_sums",
             py::overload_cast<const approx::Spec&, int64_t, bool>(&approx::needs_int64_sums));
  module.def("block_linear_kernels", &approx::ops::block_linear_kernels);
}
