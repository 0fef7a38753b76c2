// The order in which products meet an adder: along K, through a tree, in chunks.
#pragma once

#include "accumulator/adders.h"
#include "core/problem.h"

namespace approx {

struct Schedule {
  Divisor inner;  // the taps, or with channels last the channels
  bool channels_last;
  int depth;  // K
  int steps;  // K and the zeros that fill its last tree
  int chunk;  // at most `steps`
  int tree_levels;

  explicit Schedule(const Problem& problem);

  struct Place {
    int tap, channel;
  };

  // The zeros past the end read the last product's codes.
  AL_HOST_DEVICE Place place(int k) const {
    const auto [outer, within] = inner.divide(lesser(k, depth - 1));
    return channels_last ? Place{outer, within} : Place{within, outer};
  }

  AL_HOST_DEVICE int next_chunk_end(int end) const { return end + lesser(chunk, steps - end); }
};

// The state of kLanes sums that advance together.
template <class Sum, int kLanes>
struct Reduction {
  // First the running sum. Then, for each level of the tree, a left operand that awaits its right.
  Sum slots[1 + kMostTreeLevels][kLanes];

  AL_HOST_DEVICE void start() {
    for (Sum& sum : slots[0]) sum = 0;
  }

  // Takes the products of step k, and overwrites them. The trailing ones of k say how many levels
  // they complete, as the carries of a binary counter do.
  template <class Adder>
  AL_HOST_DEVICE void add(const Adder& adder, const Schedule& schedule, int k,
                          Sum (&products)[kLanes]) {
    for (Sum& product : products) product = k < schedule.depth ? product : 0;
    int slot = 0;
    for (int level = 0; level <= schedule.tree_levels; ++level) {
      slot = level == schedule.tree_levels ? 0 : 1 + level;
      if (slot != 0 && (k >> level & 1) == 0) break;
      add_lanes(adder, slots[slot], products);
    }
    for (int i = 0; i < kLanes; ++i) slots[slot][i] = products[i];
  }

  template <class Adder, class Total>
  AL_HOST_DEVICE void finish_chunk(const Adder& adder, Total* totals) {
    for (int i = 0; i < kLanes; ++i) {
      totals[i] = static_cast<Total>(adder.join(static_cast<Sum>(totals[i]), slots[0][i]));
    }
    start();
  }
};

// Writes the output of a float sum of integers that has overflowed. An integer output gets the
// greatest value of its dtype for Inf, its negative for -Inf, and the least value for NaN.
AL_HOST_DEVICE void store_overflow(const Epilogue& epilogue, int64_t sum,
                                   const RowParams<int64_t>& a, const RowParams<int64_t>& b) {
  const int64_t index = a.index + b.index;
  if (epilogue.dtype == Dtype::Int64) {
    static_cast<int64_t*>(epilogue.out)[index] = sum;
  } else if (epilogue.dtype == Dtype::Int32) {
    static_cast<int32_t*>(epilogue.out)[index] = static_cast<int32_t>(sum / (int64_t{1} << 32));
  } else {
    const float value = a.scale * b.scale * RoundedIntegerAdder::value_of(sum) + (a.bias + b.bias);
    visit_float(epilogue.dtype, [&](auto type) {
      static_cast<decltype(type)*>(epilogue.out)[index] = static_cast<decltype(type)>(value);
    });
  }
}

}  // namespace approx
