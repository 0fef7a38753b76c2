// The tail of a fused layer, as one pass over its outputs.
#include <algorithm>
#include <atomic>

#include "cpu/kernels.h"
#include "cpu/routines.h"
#include "cpu/threads.h"

namespace approx::cpu {
namespace {

constexpr int kRun = 256, kTaskRuns = 32;

// Returns whether all that reached the activation was finite.
template <class Value>
bool apply_to_run(const TailProblem& p, const Routines& routines, int64_t first, int64_t count) {
  const Tail& tail = p.tail;
  float values[kRun] = {};
  std::copy_n(p.outputs + first, count, values);
  if (const auto* residual = static_cast<const Value*>(tail.residual)) {
    for (int64_t i = 0; i < count; ++i) values[i] += static_cast<float>(residual[first + i]);
  }
  int finite = 0;
  for (const float value : values) finite += is_finite(value) ? 1 : 0;
  tail.activation.apply(values);
  if (auto* out = static_cast<Value*>(tail.values)) {
    for (int64_t i = 0; i < count; ++i) out[first + i] = Value(values[i]);
  }
  if (tail.codes) {
    routines.quantise(values, Dtype::Float32, count, tail.quantiser(), tail.codes + first);
  }
  return finite == kRun;
}

}  // namespace

void apply_tail(const TailProblem& p, Isa isa) {
  const Routines& routines = routines_for(isa);
  std::atomic<bool> all_finite = true;
  const int threads = threads_for(4 * static_cast<double>(p.count));
  visit_quantisable(p.tail.dtype, [&]<class Value>(Value) {
    parallel_for(ceil_div(p.count, kRun * kTaskRuns), threads, [&](int64_t task) {
      const int64_t end = lesser((task + 1) * kRun * kTaskRuns, p.count);
      for (int64_t first = task * kRun * kTaskRuns; first < end; first += kRun) {
        if (!apply_to_run<Value>(p, routines, first, lesser<int64_t>(kRun, end - first))) {
          all_finite = false;
        }
      }
    });
  });
  if (!all_finite) *p.tail.non_finite = NAN;
}

}  // namespace approx::cpu
