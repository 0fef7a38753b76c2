// The Python interface to multipliers.
#pragma once

#include <pybind11/pybind11.h>

#include "multiplier/spec.h"

// Python holds a Spec as its text, which it hands to the operators as it is.
template <>
struct pybind11::detail::type_caster<approx::Spec> {
  PYBIND11_TYPE_CASTER(approx::Spec, const_name("str"));

  bool load(handle source, bool /*convert*/) {
    if (!isinstance<str>(source)) return false;
    value = approx::Spec::from_text(source.cast<std::string>());
    return true;
  }

  static handle cast(const approx::Spec& spec, return_value_policy /*policy*/, handle /*parent*/) {
    return str(spec.to_text()).release();
  }
};

namespace approx {

void bind_multipliers(pybind11::module_& module);

}  // namespace approx
