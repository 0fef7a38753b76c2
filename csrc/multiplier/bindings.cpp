// The Python interface to multipliers: describing them, and calling them on single pairs.
#include "multiplier/bindings.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <stdexcept>

#include "factor/lattice.h"
#include "multiplier/limbs.h"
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

// A reduced basis, as rows, of the lattice that a square matrix's rows generate.
std::optional<Array<int64_t>> row_lattice(const Array<int64_t>& matrix) {
  if (matrix.ndim() != 2 || matrix.shape(0) != kCodes || matrix.shape(1) != kCodes) {
    throw std::invalid_argument("expected a matrix of 256 x 256");
  }
  factor::Matrix rows(kCodes);
  for (int i = 0; i < kCodes; ++i) std::copy_n(matrix.data(i), kCodes, rows[i].begin());
  const auto terms = factor::row_basis(rows, LimbSpec::kMostTerms, 10 * factor::kWorkLimit);
  if (!terms) return std::nullopt;
  Array<int64_t> basis({std::ssize(*terms), py::ssize_t{kCodes}});
  int64_t* to = basis.mutable_data();
  for (const factor::RealTerm& term : *terms) {
    for (const double value : term.w) *to++ = static_cast<int64_t>(value);
  }
  return basis;
}

// The bytes to append to a multiplier's data, and its spec with them. Each operand has terms as
// [term][code], and `shifts` has one for each term, in ascending order.
std::pair<Array<uint8_t>, Spec> pack_limbs(Spec spec, const std::vector<int>& shifts,
                                           const std::array<Array<int8_t>, 2>& terms,
                                           const std::array<Array<int64_t>, 2>& offsets) {
  LimbSpec& limbs = spec.limbs = {};
  for (int run = -1; const int shift : shifts) {
    if (run < 0 || limbs.runs[run].shift != shift) ++run;
    if (run == LimbSpec::kMostRuns) throw std::invalid_argument("the limbs have too many shifts");
    limbs.runs[run] = {shift, limbs.runs[run].terms + 1};
  }
  const LimbLayout layout = limb_layout(spec);
  const int64_t start = spec.family_bytes(), count = limbs.terms();
  Array<uint8_t> data(layout.end - start);
  uint8_t* bytes = data.mutable_data();
  std::fill_n(bytes, data.size(), 0);
  for (const int operand : {kX, kW}) {
    const int64_t codes = int64_t{1} << (operand == kX ? spec.x : spec.w).bits;
    if (terms[operand].size() != count * codes || offsets[operand].size() != codes) {
      throw std::invalid_argument("expected an entry for each code, in each term and offset");
    }
    const int8_t* from = terms[operand].data();
    for (int64_t t = 0; t < count; ++t) {
      uint8_t* to = bytes + (layout.terms[operand] - start) + t / kLimbGroup * codes * kLimbGroup;
      for (int64_t code = 0; code < codes; ++code) {
        to[code * kLimbGroup + t % kLimbGroup] = static_cast<uint8_t>(*from++);
      }
    }
    const std::span own(offsets[operand].data(), codes);
    std::memcpy(bytes + (layout.offsets[operand] - start), own.data(), own.size_bytes());
    (operand == kX ? limbs.has_x_offset : limbs.has_w_offset) =
        std::ranges::any_of(own, [](int64_t offset) { return offset != 0; });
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
  module.def("row_lattice", &row_lattice);
  module.def("pack_limbs", &pack_limbs);
  module.attr("LIMB_LIMITS") =
      std::tuple(LimbSpec::kMostTerms, LimbSpec::kMostRuns, LimbSpec::kMostShift);
  module.def("terms", [](const Spec& spec) {
    if (spec.limbs.exists()) return std::optional(spec.limbs.terms());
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
