#include "accumulator/summation.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <stdexcept>
#include <unordered_map>

#include "accumulator/reduction.h"

namespace approx {
namespace {

// Sums stay well within an int64_t, so a wider accumulator never differs from one of this width.
constexpr int kMostSumBits = 62;

double real(int64_t number) { return static_cast<double>(number); }

bool is_narrow(const AccumulatorSpec& accumulator) {
  return accumulator.kind == AdderKind::Wrap || accumulator.kind == AdderKind::Saturate;
}

bool may_be_negative(const Spec& spec) {
  if (spec.family == Family::Table) return spec.table.base < 0;
  return spec.family != Family::Formula || spec.x.is_signed || spec.w.is_signed;
}

// A negative sum in an unsigned accumulator wraps to a large one.
bool wraps_upwards(const AccumulatorSpec& accumulator, const Spec& spec) {
  return accumulator.kind == AdderKind::Wrap && !accumulator.is_signed && may_be_negative(spec);
}

double zero_point_terms(const Spec& spec, int64_t depth, bool has_zero_points) {
  return has_zero_points ? std::ldexp(real(depth), spec.x.bits + spec.w.bits) : 0;
}

AccumulatorSpec parse(const std::string& text) {
  if (text.empty()) return {};
  std::istringstream words(text);
  bool is_valid = true;
  const auto next = [&]<class Field>(Field& field, auto least, auto most) {
    int64_t number = -1;
    words >> number;
    is_valid &= static_cast<int64_t>(least) <= number && number <= static_cast<int64_t>(most);
    field = static_cast<Field>(number);
  };
  using enum AdderKind;
  AccumulatorSpec a;
  next(a.kind, Wrap, Float);
  next(a.bits, 1,
       is_narrow(a)        ? 64
       : a.kind == LowerOr ? 32
       : a.kind == Float   ? kMantissaBits
                           : 16);
  next(a.exponent_bits, a.kind == Float ? 2 : 0, 8);
  next(a.rounding, Rounding::Nearest, Rounding::Down);
  next(a.chunk, 0, INT32_MAX);
  next(a.tree_levels, 0, kMostTreeLevels);
  next(a.channels_last, 0, 1);
  next(a.compiled_number, 0, INT64_MAX);
  if (!is_valid || words.fail() || !words.eof() || a.chunk % (1 << a.tree_levels) != 0) {
    throw std::invalid_argument(
        "the accumulator's description does not come from this build of approx_linear; "
        "export or compile the model again");
  }
  return a;
}

}  // namespace

Schedule::Schedule(const Problem& problem)
    : inner(problem.accumulator.channels_last ? problem.channels : problem.window.taps),
      channels_last(problem.accumulator.channels_last),
      depth(static_cast<int>(problem.depth())),
      steps(round_up(depth, 1 << problem.accumulator.tree_levels)),
      chunk(problem.accumulator.chunk == 0 ? steps : lesser(problem.accumulator.chunk, steps)),
      tree_levels(problem.accumulator.tree_levels) {}

const AccumulatorSpec& accumulator_from_text(const std::string& text) {
  thread_local std::unordered_map<std::string, AccumulatorSpec> parsed;
  const auto found = parsed.find(text);
  return found != parsed.end() ? found->second : parsed.emplace(text, parse(text)).first->second;
}

AccumulatorSpec accumulator_for(AccumulatorSpec accumulator, const Spec& spec) {
  if (accumulator.is_exact()) return accumulator;
  if (spec.is_float() && accumulator.kind != AdderKind::Float) {
    throw std::invalid_argument("a multiplier on floats needs a float accumulator");
  }
  accumulator.is_signed = spec.x.is_signed || spec.w.is_signed;
  if (accumulator.bits > kMostSumBits && wraps_upwards(accumulator, spec)) {
    throw std::invalid_argument(
        "bits is " + std::to_string(accumulator.bits) +
        ", but an unsigned sum that may wrap from below 0 must fit torch.int64; use at most 62");
  }
  accumulator.bits = std::min(accumulator.bits, kMostSumBits);
  return accumulator;
}

Summation simplest_summation(const Accumulator& accumulator, const Spec& spec, int64_t depth,
                             bool has_zero_points) {
  if (!is_narrow(accumulator)) return {.ordered = accumulator, .narrowing = {}};
  const int64_t run = accumulator.chunk == 0 ? depth : std::min<int64_t>(accumulator.chunk, depth);
  const double reach = real(run) * real(spec.largest);
  const bool is_positive = !may_be_negative(spec);
  if (reach <= real(accumulator.highest()) && (is_positive || accumulator.is_signed)) return {};

  // The other kernels choose the width of their sums by the exact sum alone.
  const bool fits = !wraps_upwards(accumulator, spec) ||
                    needs_int64_sums(spec, depth, has_zero_points) ||
                    !needs_int64_sums(accumulator, spec, depth, has_zero_points);
  const bool wraps = accumulator.kind == AdderKind::Wrap;
  if (run < depth || !fits || !(wraps || is_positive)) {
    return {.ordered = accumulator, .narrowing = {}};
  }
  return {.ordered = {},
          .narrowing = {wraps ? Narrowing::Kind::Wrap : Narrowing::Kind::Clamp,
                        accumulator.lowest(), accumulator.highest()}};
}

double largest_sum(const AccumulatorSpec& accumulator, const Spec& spec, int64_t depth) {
  const double exact = real(depth) * real(spec.largest);
  const double chunks = accumulator.chunk == 0 ? 1 : real(ceil_div(depth, accumulator.chunk));
  if (accumulator.is_exact()) return exact;
  if (accumulator.kind == AdderKind::Float) {
    return std::ldexp(chunks, 1 << (accumulator.exponent_bits - 1));
  }
  if (is_narrow(accumulator)) {
    const double held = chunks * real(accumulator.highest());
    return wraps_upwards(accumulator, spec) ? held : std::min(held, exact);
  }
  // No addition errs by as much as twice the span of the approximate bits.
  const double additions = real(round_up(depth, 1 << accumulator.tree_levels));
  return exact + std::ldexp(additions, accumulator.bits + 1);
}

bool needs_int64_sums(const AccumulatorSpec& accumulator, const Spec& spec, int64_t depth,
                      bool has_zero_points) {
  if (spec.is_float()) return false;
  if (accumulator.kind == AdderKind::Float || accumulator.kind == AdderKind::Compiled) return true;
  const double step = std::ldexp(2, accumulator.bits) + 2 * real(spec.largest);
  const double whole =
      largest_sum(accumulator, spec, depth) + zero_point_terms(spec, depth, has_zero_points);
  return std::max(step, whole) >= INT32_MAX;
}

}  // namespace approx
