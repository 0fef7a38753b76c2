// Quantising by blocks, and adding the blocks' scaled sums.
#include "cpu/kernels.h"
#include "cpu/threads.h"

// Without the instruction, fmaf is a call for each output.
#ifdef __x86_64__
#define AL_WITH_FMA __attribute__((target_clones("fma", "default")))
#else
#define AL_WITH_FMA
#endif

namespace approx::cpu {
namespace {

AL_WITH_FMA void add_row(const BlockAddProblem& p, int64_t row) {
  const int64_t columns = p.columns, lines = p.groups * p.rows;
  float* __restrict total = p.total + row * columns;
  for (int64_t block = 0; block < p.blocks; ++block) {
    const float x_scale = p.x_scales[block * lines + row];
    const float* w_scales = p.w_scales + (block * p.groups + row / p.rows) * columns;
    const int64_t start = (block * lines + row) * columns;
    if (p.is_integer) {
      const int32_t* sums = static_cast<const int32_t*>(p.sums) + start;
      for (int64_t n = 0; n < columns; ++n) {
        total[n] = add_block(total[n], static_cast<float>(sums[n]), x_scale, w_scales[n]);
      }
    } else {
      const float* sums = static_cast<const float*>(p.sums) + start;
      for (int64_t n = 0; n < columns; ++n) {
        total[n] = add_block(total[n], sums[n], x_scale, w_scales[n]);
      }
    }
  }
}

}  // namespace

void quantise_blocks(const BlockQuantiseProblem& problem) {
  const int threads = threads_for(8 * static_cast<double>(problem.rows * problem.depth));
  visit_float(problem.dtype, [&](auto type) {
    parallel_for(problem.rows, threads, [&](int64_t row) {
      for (int64_t block = 0; block < problem.blocks; ++block) {
        problem.quantise<decltype(type)>(row * problem.blocks + block, 0, 1,
                                         [](float own) { return own; });
      }
    });
  });
}

void add_blocks(const BlockAddProblem& problem) {
  const int64_t lines = problem.groups * problem.rows;
  const int threads = threads_for(static_cast<double>(problem.blocks * lines * problem.columns));
  parallel_for(lines, threads, [&](int64_t row) { add_row(problem, row); });
}

}  // namespace approx::cpu
