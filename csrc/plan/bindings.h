// The Python interface to kernel choice.
#pragma once

#include <pybind11/pybind11.h>

namespace approx {

void bind_plans(pybind11::module_& module);

}  // namespace approx
