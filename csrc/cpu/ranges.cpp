#include <vector>

#include "cpu/kernels.h"
#include "cpu/routines.h"
#include "cpu/threads.h"

namespace approx::cpu {

void find_ranges(const RangeProblem& problem, Isa isa) {
  constexpr int64_t kTaskValues = 1 << 15, kMaxParts = 1024;
  const auto find_range = routines_for(isa).find_range;
  const int64_t rows = problem.rows, length = problem.length;
  const int threads = threads_for(0.25 * static_cast<double>(rows) * static_cast<double>(length));
  const auto range_of = [&](int64_t row, int64_t first, int64_t count) {
    const int64_t offset = (row * length + first) * size_of(problem.dtype);
    return find_range(static_cast<const char*>(problem.values) + offset, problem.dtype, count);
  };

  if (length <= kTaskValues || rows >= int64_t{4} * threads) {
    const int64_t batch = ceil_div(kTaskValues, length + 1);
    return parallel_for(ceil_div(rows, batch), threads, [&](int64_t task) {
      for (int64_t row = task * batch; row < lesser(rows, (task + 1) * batch); ++row) {
        problem.out.write(row, range_of(row, 0, length));
      }
    });
  }

  const int64_t part = greater(kTaskValues, ceil_div(length, kMaxParts));
  const int64_t parts = ceil_div(length, part);
  std::vector<Range> found(rows * parts);
  parallel_for(rows * parts, threads, [&](int64_t task) {
    const int64_t first = task % parts * part;
    found[task] = range_of(task / parts, first, lesser(part, length - first));
  });
  for (int64_t row = 0; row < rows; ++row) {
    Range range{0, 0};
    for (int64_t i = row * parts; i < (row + 1) * parts; ++i) {
      range = {lesser(range.lo, found[i].lo), greater(range.hi, found[i].hi)};
    }
    problem.out.write(row, range);
  }
}

}  // namespace approx::cpu
