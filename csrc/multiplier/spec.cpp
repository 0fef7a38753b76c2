#include "multiplier/spec.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <unordered_map>

#include "multiplier/float_functors.h"
#include "multiplier/limbs.h"
#include "multiplier/multiplier.h"

namespace approx {
namespace {

// Calls visit(name, field) for every field of a Spec, const or not.
void for_each_field(auto& spec, const auto& visit) {
  const auto visit_factors = [&](const std::string& prefix, auto& factors) {
    visit(prefix + "terms", factors.terms);
    visit(prefix + "x_offset", factors.has_x_offset);
    visit(prefix + "w_offset", factors.has_w_offset);
  };
  visit("family", spec.family);
  visit("x_bits", spec.x.bits);
  visit("x_signed", spec.x.is_signed);
  visit("w_bits", spec.w.bits);
  visit("w_signed", spec.w.is_signed);
  visit("largest", spec.largest);
  visit("base", spec.table.base);
  visit("planes", spec.table.planes);
  visit_factors("", spec.table.factors);
  visit_factors("residual_", spec.table.residual_factors);
  visit("residual_step", spec.table.residual_step);
  visit("formula", spec.formula.kind);
  visit("first_row", spec.formula.first_row);
  visit("rows", spec.formula.rows);
  visit("columns", spec.formula.columns);
  visit("k", spec.formula.k);
  visit("float_kind", spec.floats.kind);
  visit("mantissa_bits", spec.floats.mantissa_bits);
  visit("subnormals", spec.floats.keeps_subnormals);
  visit("mantissa_offset", spec.floats.offset);
  visit("compiled_number", spec.compiled_number);
  for (int r = 0; r < LimbSpec::kMostRuns; ++r) {
    visit("shift" + std::to_string(r), spec.limbs.runs[r].shift);
    visit("terms" + std::to_string(r), spec.limbs.runs[r].terms);
  }
  visit("limb_x_offset", spec.limbs.has_x_offset);
  visit("limb_w_offset", spec.limbs.has_w_offset);
}

std::map<std::string, int64_t> fields_of(const Spec& spec) {
  std::map<std::string, int64_t> fields;
  for_each_field(spec, [&](const std::string& name, auto field) {
    fields[name] = static_cast<int64_t>(field);
  });
  return fields;
}

bool within(int64_t value, int64_t least, int64_t most) { return least <= value && value <= most; }

bool has_valid_limbs(const Spec& spec) {
  const LimbSpec& limbs = spec.limbs;
  if (!limbs.exists()) return limbs == LimbSpec{};
  int least_shift = 0;
  for (const auto& [shift, terms] : std::span(limbs.runs, limbs.run_count())) {
    if (!within(shift, least_shift, LimbSpec::kMostShift)) return false;
    if (!within(terms, 1, LimbSpec::kMostTerms)) return false;
    least_shift = shift + 1;
  }
  const auto is_spare = [](LimbSpec::Run run) { return run == LimbSpec::Run{}; };
  return spec.is_function() && !spec.is_float() && limbs.terms() <= LimbSpec::kMostTerms &&
         std::ranges::all_of(std::span(limbs.runs).subspan(limbs.run_count()), is_spare);
}

// Whether kernels can run it without reading past a table or shifting past a word.
bool is_valid(const Spec& spec) {
  const FormulaParameters& formula = spec.formula;
  const int most_bits = spec.is_function() ? 16 : 8;
  return spec.family <= Family::CompiledFloat && within(spec.x.bits, 2, most_bits) &&
         within(spec.w.bits, 2, most_bits) &&
         (spec.family != Family::WideTable || spec.x.bits + spec.w.bits <= kMostWideTableBits) &&
         within(spec.table.planes, 1, 2) && spec.table.factors.terms <= kMaxTerms &&
         spec.table.residual_factors.terms <= kMaxResidualTerms &&
         formula.kind < FormulaKind::kCount && within(formula.first_row, 0, 15) &&
         within(formula.rows, 0, 16 - formula.first_row) && within(formula.columns, 0, 31) &&
         within(formula.k, 0, 16) && spec.floats.kind <= FloatKind::kE5M2 &&
         within(spec.floats.mantissa_bits, 0, kMantissaBits) &&
         within(spec.floats.offset, 0, 1 << kMantissaBits) && has_valid_limbs(spec);
}

Spec parse(const std::string& text) {
  auto fields = fields_of(Spec{});
  std::istringstream words(text);
  for (std::string name; std::getline(words >> std::ws, name, '=');) words >> fields[name];
  Spec spec;
  for_each_field(spec, [&]<class Field>(const std::string& name, Field& field) {
    field = static_cast<Field>(fields[name]);
  });
  // An unknown name, or a number that its field cannot hold, does not survive the way back.
  if (!is_valid(spec) || spec.to_text() != text) {
    throw std::invalid_argument(
        "the multiplier's description does not come from this build of approx_linear; "
        "export or compile the model again");
  }
  return spec;
}

}  // namespace

std::string Spec::to_text() const {
  const auto defaults = fields_of(Spec{});
  std::string text;
  for_each_field(*this, [&](const std::string& name, auto field) {
    const auto value = static_cast<int64_t>(field);
    if (value == defaults.at(name)) return;
    text += (text.empty() ? "" : " ") + name + "=" + std::to_string(value);
  });
  return text;
}

// Parsing takes longer than a small layer does, so each text is parsed once.
const Spec& Spec::from_text(const std::string& text) {
  thread_local std::unordered_map<std::string, Spec> parsed;
  const auto found = parsed.find(text);
  return found != parsed.end() ? found->second : parsed.emplace(text, parse(text)).first->second;
}

FloatFormat Spec::float_format() const {
  if (!is_function() || !is_float()) return {};
  return {floats.kind, floats.mantissa_bits, floats.keeps_subnormals};
}

int64_t Spec::family_bytes() const {
  if (family == Family::WideTable) return int64_t{sizeof(int32_t)} << (x.bits + w.bits);
  if (family == Family::MantissaTable) return MantissaTable::kTableBytes;
  return family == Family::Table ? sizeof(TableData) : 0;
}

int64_t Spec::data_bytes() const {
  return limbs.exists() ? limb_layout(*this).end : family_bytes();
}

bool needs_int64_sums(const Spec& spec, int64_t depth, bool has_zero_points) {
  if (spec.is_float()) return false;
  // The zero-point terms of one product never pass the largest exact product of unsigned codes.
  const int64_t zero_terms = has_zero_points ? int64_t{1} << (spec.x.bits + spec.w.bits) : 0;
  return spec.largest + zero_terms > INT32_MAX / std::max<int64_t>(depth, 1);
}

Spec formula_spec(const Formula& formula) {
  Spec spec{.family = Family::Formula,
            .x = formula.x_format,
            .w = formula.w_format,
            .formula = static_cast<const FormulaParameters&>(formula)};
  if (!is_valid(spec)) throw std::invalid_argument("a parameter is out of range");
  // Only DRUM can pass the largest exact product, and it grows with its operands.
  const auto extreme = [](CodeFormat format) {
    return format.is_signed ? format.lowest() : format.highest();
  };
  const int x = extreme(spec.x), w = extreme(spec.w);
  spec.largest = std::max(std::abs(int64_t{x} * w), std::abs(formula(x, w)));
  return spec;
}

Spec wide_table_spec(const int32_t* table, CodeFormat x, CodeFormat w) {
  const auto [lo, hi] = std::ranges::minmax(std::span(table, size_t{1} << (x.bits + w.bits)));
  return {
      .family = Family::WideTable, .x = x, .w = w, .largest = std::max(-int64_t{lo}, int64_t{hi})};
}

}  // namespace approx
