#include "plan/bindings.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>

#include "core/debug.h"
#include "multiplier/bindings.h"
#include "plan/choice.h"

namespace py = pybind11;
using py::literals::operator""_a;

namespace approx {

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
      .def_property_readonly(
          "kernel", [](const Plan& p) { return kKernelNames[static_cast<int>(p.kernel())]; })
      .def_readonly("scratch_bytes", &Plan::scratch_bytes)
      .def_readonly("seconds", &Plan::seconds)
      .def("__repr__", &Plan::describe);
  py::class_<Choice>(module, "Choice")
      .def_readonly("plan", &Choice::plan)
      .def_readonly("candidates", &Choice::candidates);
  module.def("plans", [](const Shape& shape, const Spec& spec, const Device& device) {
    const int64_t least = std::min({shape.groups, shape.rows, shape.columns, shape.depth(),
                                    int64_t{shape.code_bytes}, int64_t{device.processors}});
    if (least < 1) {
      throw std::invalid_argument("a count of the shape or device is " + std::to_string(least) +
                                  "; make each at least 1");
    }
    return rank_plans(shape, spec, device, Kernel::Auto);
  });
}

}  // namespace approx
