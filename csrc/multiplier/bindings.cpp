// The Python interface to multipliers: describing them, and calling them on single pairs.
#include "multiplier/bindings.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <bit>
#include <stdexcept>

#include "multiplier/visit.h"

namespace py = pybind11;
using py::literals::operator""_a;

namespace approx {
namespace {

using Signs = std::pair<bool, bool>;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// The two inputs of the circuit whose products are table[x][w].
std::pair<CodeFormat, CodeFormat> inputs_of(const Array<int32_t>& table, Signs signs, int most) {
  const auto bits = [&](int dim) {
    const auto size = static_cast<size_t>(table.ndim() == 2 ? table.shape(dim) : 0);
    if (!std::has_single_bit(size) || size < 4 || size > size_t{1} << most) {
      throw std::invalid_argument("a table has two dimensions, each a power of two from 4 to " +
                                  std::to_string(1 << most));
    }
    return std::countr_zero(size);
  };
  return {{bits(0), signs.first}, {bits(1), signs.second}};
}

std::pair<Array<uint8_t>, Spec> prepare(const Array<int32_t>& table, Signs signs) {
  const auto [x, w] = inputs_of(table, signs, 8);
  Array<uint8_t> data(sizeof(TableData));
  auto& tables = *reinterpret_cast<TableData*>(data.mutable_data());
  Spec spec;
  {
    const py::gil_scoped_release release;
    spec = prepare_table(table.data(), x, w, tables);
  }
  return {data, spec};
}

Array<float> multiply_floats(const Array<uint8_t>& data, const Spec& spec, const Array<float>& x,
                             const Array<float>& w) {
  const FloatFormat format = spec.float_format();
  if (!format.exists() || data.size() != spec.data_bytes() || x.size() != w.size()) {
    throw std::invalid_argument("expected a float multiplier, and operands of one length");
  }
  const py::ssize_t count = x.size();
  Array<float> products(count);
  const float *xs = x.data(), *ws = w.data();
  float* out = products.mutable_data();
  visit_float_functor({spec, data.data()}, [&](const auto& functor) {
    for (py::ssize_t i = 0; i < count; ++i) {
      out[i] = multiply_codes(functor, format.round(xs[i]), format.round(ws[i]));
    }
  });
  return products;
}

void bind_integers(py::module_& module) {
  using Bits = std::pair<int, int>;
  py::enum_<FormulaKind>(module, "FormulaKind")
      .value("array", FormulaKind::kArray)
      .value("mitchell", FormulaKind::kMitchell)
      .value("drum", FormulaKind::kDrum)
      .value("kulkarni", FormulaKind::kKulkarni)
      .value("swapped_array", FormulaKind::kSwappedArray);
  py::class_<Formula>(module, "Formula")
      .def(py::init([](FormulaKind kind, Bits bits, Signs signs, int first_row, int rows,
                       int columns, int k) {
             return Formula{{kind, first_row, rows, columns, k},
                            {bits.first, signs.first},
                            {bits.second, signs.second}};
           }),
           "kind"_a, "bits"_a, "signs"_a, "first_row"_a = 0, "rows"_a = 0, "columns"_a = 0,
           "k"_a = 0)
      .def("__call__", py::vectorize(&Formula::operator()), "x"_a, "w"_a);
  module.def("formula_spec", &formula_spec);
  module.def("prepare_table", &prepare, "table"_a, "signs"_a);
  module.def("wide_table_spec", [](const Array<int32_t>& table, Signs signs) {
    const auto [x, w] = inputs_of(table, signs, 16);
    return wide_table_spec(table.data(), x, w);
  });
  module.def(
      "compiled_integer_spec",
      [](int64_t number, Bits bits, Signs signs, int64_t largest) {
        return Spec{.family = Family::CompiledInteger,
                    .x = {bits.first, signs.first},
                    .w = {bits.second, signs.second},
                    .largest = largest,
                    .compiled_number = number};
      },
      "number"_a, "bits"_a, "signs"_a, "largest"_a);
  module.def("terms", [](const Spec& spec) {
    const FactorSpec factors = spec.table.factors;
    return factors.exists() ? std::optional(factors.terms) : std::nullopt;
  });
}

void bind_floats(py::module_& module) {
  py::enum_<Family>(module, "FloatFamily")
      .value("sum", Family::MantissaSum)
      .value("product", Family::MantissaProduct)
      .value("table", Family::MantissaTable)
      .value("compiled", Family::CompiledFloat);
  py::enum_<FloatKind>(module, "FloatKind")
      .value("float32", FloatKind::kFloat32)
      .value("bfloat16", FloatKind::kBFloat16)
      .value("float16", FloatKind::kFloat16)
      .value("float8_e4m3fn", FloatKind::kE4M3)
      .value("float8_e5m2", FloatKind::kE5M2);
  module.attr("EXACT_SPEC") = Spec{.family = Family::ExactFloat};
  module.def(
      "float_spec",
      [](Family family, FloatKind kind, int mantissa_bits, bool subnormals, int offset,
         int64_t number) {
        return Spec{.family = family,
                    .floats = {kind, mantissa_bits, subnormals, offset},
                    .compiled_number = number};
      },
      "family"_a, "kind"_a, "mantissa_bits"_a, "subnormals"_a, "offset"_a = 0, "number"_a = 0);
  module.def("multiply_floats", &multiply_floats);
}

}  // namespace

void bind_multipliers(py::module_& module) {
  bind_integers(module);
  bind_floats(module);
}

}  // namespace approx
