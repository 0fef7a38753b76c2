// What the host knows of a multiplier: enough to choose a kernel and to read the device's data.
#pragma once

#include <cstdint>
#include <string>

#include "core/dtype.h"
#include "core/float_format.h"
#include "core/quantiser.h"
#include "multiplier/formulas.h"

namespace approx {

// Those after ExactFloat are functions, which run through their functor (functor.h) alone. The ones
// on integers come first, and then those on floats.
enum class Family : uint8_t {
  Table,
  ExactFloat,
  WideTable,
  Formula,
  CompiledInteger,
  MantissaSum,
  MantissaProduct,
  MantissaTable,
  CompiledFloat
};

struct FactorSpec {
  int terms = -1;  // -1 when there are no factors
  bool has_x_offset = false, has_w_offset = false;

  bool exists() const { return terms >= 0; }
  bool operator==(const FactorSpec&) const = default;
};

// The forms in which TableData holds a table of up to 8 x 8 bits.
struct TableSpec {
  int64_t base = 0;  // the least product
  int planes = 1;
  FactorSpec factors{}, residual_factors{};
  int residual_step = 1;

  bool operator==(const TableSpec&) const = default;
};

// A wide multiplier as sums of int8 products, whose tables limbs.h finds:
//   product(x, w) = x_offset[x] + w_offset[w]
//                   + sum over runs of 2^shift * sum over the run's terms t of x_t[x] * w_t[w]
struct LimbSpec {
  static constexpr int kMostRuns = 8, kMostTerms = 128, kMostShift = 31;

  struct Run {
    int shift = 0, terms = 0;

    bool operator==(const Run&) const = default;
  };

  // In ascending shift, and then the spare ones, which have no terms. Terms are numbered through.
  Run runs[kMostRuns]{};
  bool has_x_offset = false, has_w_offset = false;

  bool exists() const { return runs[0].terms > 0; }
  int terms() const {
    int count = 0;
    for (const Run& run : runs) count += run.terms;
    return count;
  }
  int run_count() const {
    int count = 0;
    for (const Run& run : runs) count += run.terms > 0 ? 1 : 0;
    return count;
  }
  bool operator==(const LimbSpec&) const = default;
};

// How a multiplier on floats reads its operands.
struct FloatSpec {
  FloatKind kind = FloatKind::kFloat32;
  int mantissa_bits = 0;
  bool keeps_subnormals = false;
  int offset = 0;  // that a MantissaSum adds, in units of 2^-23

  bool operator==(const FloatSpec&) const = default;
};

struct Spec {
  Family family = Family::Table;
  CodeFormat x{}, w{};  // the circuit's two inputs
  int64_t largest = 0;  // the greatest magnitude of a product

  // Each family sets only its own part.
  TableSpec table{};
  FormulaParameters formula{};
  FloatSpec floats{};
  int64_t compiled_number = 0;
  LimbSpec limbs{};  // of any function on integers that has been factored

  // It crosses the operator boundary as text, which torch.compile and torch.export keep as a
  // constant: "name=number" for each field that is not at its default.
  std::string to_text() const;
  static const Spec& from_text(const std::string& text);

  bool is_float() const { return family == Family::ExactFloat || family >= Family::MantissaSum; }
  bool is_function() const { return family > Family::ExactFloat; }
  bool is_compiled() const {
    return family == Family::CompiledInteger || family == Family::CompiledFloat;
  }
  int function_code_bytes() const { return is_float() ? 4 : 2; }
  // Exact floats keep the dtype of their tensors.
  int code_bytes(Dtype dtype) const {
    return is_function() ? function_code_bytes() : is_float() ? size_of(dtype) : 1;
  }
  FloatFormat float_format() const;  // exists only for a functor on floats
  int64_t family_bytes() const;      // The data starts with these, and any limbs follow.
  int64_t data_bytes() const;
  bool operator==(const Spec&) const = default;
};

// Whether a layer's or a raw sum of `depth` products may pass 32 bits.
bool needs_int64_sums(const Spec& spec, int64_t depth, bool has_zero_points);

// The widths of a table's two operands add up to no more.
constexpr int kMostWideTableBits = 24;

Spec formula_spec(const Formula& formula);
Spec wide_table_spec(const int32_t* table, CodeFormat x, CodeFormat w);

}  // namespace approx
