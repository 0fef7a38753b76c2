// The pybind11 module, and the registration of the tensor operators.
#include "multiplier/bindings.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <type_traits>

#include "core/debug.h"
#include "cpu/compiled.h"
#include "cuda/compiled.h"
#include "multiplier/compiled.h"
#include "ops/ops.h"
#include "ops/run.h"

#ifndef APPROX_LINEAR_ARCHITECTURES
#define APPROX_LINEAR_ARCHITECTURES ""
#endif

STABLE_TORCH_LIBRARY(approx_linear, library) {
  library.def(
      "linear(Tensor x, Tensor? x_range, Tensor w, Tensor? w_range, Tensor? bias, Tensor data, "
      "str spec, int kernel, ScalarType dtype) -> Tensor");
  library.def(
      "conv2d(Tensor x, Tensor? x_range, Tensor w, Tensor? w_range, Tensor? bias, Tensor data, "
      "str spec, int kernel, ScalarType dtype, int[] window, int groups, bool channels_last) "
      "-> Tensor");
  library.def("ranges(Tensor values, int dims) -> Tensor");
  library.def("quantize(Tensor values, Tensor range, int bits, bool signed) -> Tensor");
  library.def(
      "dequantize(Tensor(a!) out, Tensor values, Tensor range, int bits, bool signed, Tensor? map) "
      "-> ()");
  library.def(
      "mask_clipped(Tensor(a!) grad, Tensor values, Tensor range, int bits, bool signed) -> ()");
  library.def(
      "lookup_gradient(Tensor grad, Tensor p, Tensor q, Tensor q_range, Tensor table) -> Tensor");
}

// One registration for every device, so that a device without kernels gets our own error.
STABLE_TORCH_LIBRARY_IMPL(approx_linear, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&approx::ops::linear));
  library.impl("conv2d", TORCH_BOX(&approx::ops::conv2d));
  library.impl("ranges", TORCH_BOX(&approx::ops::ranges));
  library.impl("quantize", TORCH_BOX(&approx::ops::quantize));
  library.impl("dequantize", TORCH_BOX(&approx::ops::dequantize));
  library.impl("mask_clipped", TORCH_BOX(&approx::ops::mask_clipped));
  library.impl("lookup_gradient", TORCH_BOX(&approx::ops::lookup_gradient));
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
#endif
}

void bind_plans(py::module_& module) {
  module.attr("KERNELS") =
      std::vector<std::string>(std::begin(kKernelNames), std::end(kKernelNames));
  py::enum_<Isa> isa(module, "Isa");
  for (size_t i = 0; i < std::size(kIsaNames); ++i) isa.value(kIsaNames[i], static_cast<Isa>(i));
  py::class_<Device>(module, "Device")
      .def(py::init<bool, int, Isa, int, int, int64_t>(), "is_cuda"_a, "processors"_a,
           "isa"_a = Isa::Portable, "capability"_a = 0, "shared_bytes"_a = 0,
           "scratch_bytes"_a = Limits{}.scratch_bytes)
      .def_readonly("processors", &Device::processors)
      .def_readonly("isa", &Device::isa)
      .def_readonly("capability", &Device::capability)
      .def_readonly("shared_bytes", &Device::shared_bytes);
  py::class_<Shape>(module, "Shape")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, int, bool, bool, bool, bool,
                    bool>(),
           "groups"_a = 1, "rows"_a = 1, "columns"_a = 1, "channels"_a = 1, "taps"_a = 1,
           "code_bytes"_a = 1, "can_swap"_a = true, "is_scaled"_a = false,
           "x_has_zero_point"_a = false, "w_has_zero_point"_a = false, "has_int64_sums"_a = false);
  py::class_<Plan>(module, "Plan")
      .def_property_readonly("kernel",
                             [](const Plan& p) { return kKernelNames[static_cast<int>(p.kernel)]; })
      .def_readonly("scratch_bytes", &Plan::scratch_bytes)
      .def_readonly("seconds", &Plan::seconds)
      .def("__repr__", &Plan::describe);
  py::class_<Choice>(module, "Choice")
      .def_readonly("plan", &Choice::plan)
      .def_readonly("candidates", &Choice::candidates);
  module.def("describe_device", &describe_device, "cuda_index"_a);
  module.def("plans", [](const Shape& shape, const Spec& spec, const Device& device) {
    const int64_t least = std::min({shape.groups, shape.rows, shape.columns, shape.depth(),
                                    int64_t{shape.code_bytes}, int64_t{device.processors}});
    if (least < 1) reject("a count of the shape or device is ", least, "; make each at least 1");
    return rank_plans(shape, spec, device, Kernel::Auto);
  });
  module.def("last_choice", &last_choice);
}

void bind_debugging(py::module_& module) {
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
}
