#include <algorithm>
#include <limits>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace approx::cpu {
namespace {

bool is_flagged(const uint8_t* flags) {
  if (flags == nullptr) return false;
  uint8_t any = 0;
  for (int i = 0; i < kFlagBytes; ++i) any |= flags[i];
  return any != 0;
}

bool is_finite_line(const PoisonProblem::Operand& operand, int group, int line) {
  for (int tap = 0; tap < operand.window.taps; ++tap) {
    for (int channel = 0; channel < operand.source.channel.size; ++channel) {
      if (!operand.is_finite_at(group, line, tap, channel)) return false;
    }
  }
  return true;
}

void poison_lines(const PoisonProblem& problem, const PoisonProblem::Operand& operand,
                  const OperandParams& side, const OperandParams& other) {
  if (!is_flagged(operand.flags)) return;
  const int64_t groups = std::max(problem.x.source.group.size, problem.w.source.group.size);
  const bool is_shared = operand.source.group.size == 1;
  parallel_for(groups * side.count, thread_count(), [&](int64_t task) {
    const auto group = static_cast<int>(task / side.count), i = static_cast<int>(task % side.count);
    if (is_finite_line(operand, is_shared ? 0 : group, i)) return;
    const RowParams<float> line = side.params<float>(group, i, {});
    for (int j = 0; j < other.count; ++j) {
      problem.epilogue.store(std::numeric_limits<float>::quiet_NaN(), line,
                             other.params<float>(group, j, {}));
    }
  });
}

}  // namespace

void poison(const PoisonProblem& problem) {
  poison_lines(problem, problem.x, problem.epilogue.rows, problem.epilogue.columns);
  poison_lines(problem, problem.w, problem.epilogue.columns, problem.epilogue.rows);
}

}  // namespace approx::cpu
