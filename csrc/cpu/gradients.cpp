// The kernels of the backward pass.
#include "cpu/kernels.h"
#include "cpu/routines.h"
#include "cpu/threads.h"

namespace approx::cpu {
namespace {

constexpr int64_t kTaskValues = 1 << 13;

// Calls body(quantiser, first, last) for runs of elements that share a scale.
template <class Body>
void for_each_run(const ElementProblem& p, const Body& body) {
  const int64_t run = p.run();
  const int threads = threads_for(2 * static_cast<double>(p.count));
  parallel_for(ceil_div(p.count, kTaskValues), threads, [&](int64_t task) {
    const int64_t end = lesser((task + 1) * kTaskValues, p.count);
    for (int64_t first = task * kTaskValues; first < end;) {
      const int64_t last = lesser(round_up(first + 1, run), end);
      body(p.quantiser_at(first), first, last);
      first = last;
    }
  });
}

// Codes that fit a byte come from the vector routine of the forward pass.
template <class Value, class Out>
void dequantise_as(const DequantiseProblem& p, Isa isa) {
  constexpr int64_t kLeastValues = 16;
  const auto quantise = routines_for(isa).quantise;
  float entries[kCodes];
  for (int byte = 0; byte < kCodes; ++byte) {
    entries[byte] = p.mapped(p.format.is_signed && byte >= kCodes / 2 ? byte - kCodes : byte);
  }
  for_each_run(p, [&](Quantiser quantiser, int64_t first, int64_t last) {
    const Value* values = static_cast<const Value*>(p.values) + first;
    Out* out = static_cast<Out*>(p.out) + first;
    const int64_t count = last - first;
    uint8_t codes[kTaskValues];
    if (p.format.bits <= 8 && count >= kLeastValues &&
        quantise(values, p.dtype, count, quantiser, codes)) {
      for (int64_t i = 0; i < count; ++i) {
        out[i] = Out(quantiser.scale * (entries[codes[i]] - quantiser.zero));
      }
    } else {
      for (int64_t i = 0; i < count; ++i) out[i] = Out(p(quantiser, static_cast<float>(values[i])));
    }
  });
}

template <class Value>
void mask_as(const MaskProblem& p) {
  const auto* values = static_cast<const Value*>(p.values);
  auto* grad = static_cast<Value*>(p.out);
  for_each_run(p, [&](Quantiser quantiser, int64_t first, int64_t last) {
    // Clipping starts half a step past the last code, so most values need no division.
    const float low = quantiser.scale * (quantiser.lowest - quantiser.zero - 0.25F);
    const float high = quantiser.scale * (quantiser.highest - quantiser.zero + 0.25F);
    for (int64_t i = first; i < last; ++i) {
      const auto value = static_cast<float>(values[i]);
      if ((value <= low || value >= high) && quantiser.clips(value)) grad[i] = Value{};
    }
  });
}

}  // namespace

void dequantise(const DequantiseProblem& p, Isa isa) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) {
    visit_quantisable(p.out_dtype, [&]<class Out>(Out) { dequantise_as<Value, Out>(p, isa); });
  });
}

void mask(const MaskProblem& p) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) { mask_as<Value>(p); });
}

void stack_terms(const StackProblem& p) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) {
    visit_quantisable(p.out_dtype, [&]<class Term>(Term) {
      for_each_run(p, [&](Quantiser quantiser, int64_t first, int64_t last) {
        Term* out = static_cast<Term*>(p.out) + first * p.terms;
        for (int64_t i = first; i < last; ++i) {
          const auto value = static_cast<float>(static_cast<const Value*>(p.values)[i]);
          const float* row = p.row_of(quantiser, value);
          for (int term = 0; term < p.terms; ++term) {
            *out++ = Term(StackProblem::entry(row, term, quantiser.scale, quantiser.zero));
          }
        }
      });
    });
  });
}

void unstack_terms(const UnstackProblem& p) {
  visit_quantisable(p.dtype, [&]<class Value>(Value) {
    visit_quantisable(p.out_dtype, [&]<class Term>(Term) {
      for_each_run(p, [&](Quantiser quantiser, int64_t first, int64_t last) {
        for (int64_t i = first; i < last; ++i) p.compute<Value, Term>(quantiser, i);
      });
    });
  });
}

void look_up(const LookupProblem& p) {
  constexpr int64_t kTaskItems = 64;
  const int64_t items = p.items(), length = ceil_div(p.q_rows, p.slices);
  const double products = static_cast<double>(items * length) * LookupProblem::kWidth;
  parallel_for(ceil_div(items, kTaskItems), threads_for(2 * products), [&](int64_t task) {
    const int64_t last = lesser((task + 1) * kTaskItems, items);
    for (int64_t item = task * kTaskItems; item < last; ++item) p.compute(item);
  });
}

}  // namespace approx::cpu
