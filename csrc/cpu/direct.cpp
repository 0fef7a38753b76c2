// The direct kernel: one filter at a time slides over the pixels, which are read where they lie. It
// serves depthwise convolutions and other groups too small to repay a panel.
#include "cpu/tiles.h"
#include "cpu/vectors.h"
#include "multiplier/visit.h"

namespace approx::cpu {
namespace {

// The table rows of so many weights stay in L1.
constexpr int kSlab = 32;

template <class Code>
struct Filter {
  int depth;
  const Code* weights;
  const int64_t* offsets;  // of each k within a window, in codes
};

template <int kPixels, class Functor, class Code, class Sum>
void add_pixels(Functor functor, Filter<Code> filter, const Band& pixels, int first, Sum* sums) {
  const Code* windows[kPixels];
  Sum totals[kPixels] = {};
  for (int p = 0; p < kPixels; ++p) {
    windows[p] = reinterpret_cast<const Code*>(pixels.line(first + p));
  }
  for (int k = 0; k < filter.depth; ++k) {
    for (int p = 0; p < kPixels; ++p) {
      totals[p] += multiply_codes(functor, windows[p][filter.offsets[k]], filter.weights[k]);
      keep_scalar(totals[p]);
    }
  }
  for (int p = 0; p < kPixels; ++p) sums[first + p] += totals[p];
}

template <class Functor, class Sum = typename Functor::Sum>
void sum_tile(const Functor& functor, const Tile<Sum>& tile) {
  using Code = typename Functor::Code;
  const Band &filters = tile.rows, &pixels = tile.columns;
  thread_local Buffer<uint8_t> buffer;
  uint8_t* copy = buffer.reserve(filters.count() * filters.copy_stride(kSlab));
  const int64_t depth = pixels.operand().depth();
  for (int64_t k = 0; k < depth; k += kSlab) {
    const auto count = static_cast<int>(lesser<int64_t>(kSlab, depth - k));
    int64_t offsets[kSlab] = {}, *next = offsets;
    pixels.operand().for_each_run(k, count, [&](int64_t offset, int64_t length) {
      for (int64_t i = 0; i < length; ++i) *next++ = offset / int64_t{sizeof(Code)} + i;
    });
    const Slab weights = filters.view(0, filters.count(), k, count, copy);
    for (int f = 0; f < filters.count(); ++f) {
      const Filter<Code> filter{
          count, reinterpret_cast<const Code*>(weights.codes + f * weights.stride), offsets};
      Sum* sums = tile.sums + f * tile.stride;
      int p = 0;
      for (; p + 4 <= pixels.count(); p += 4) add_pixels<4>(functor, filter, pixels, p, sums);
      for (; p < pixels.count(); ++p) add_pixels<1>(functor, filter, pixels, p, sums);
    }
  }
}

}  // namespace

void direct(const Gemm& gemm) {
  visit_byte_table<kW>(
      gemm.multiplier, gemm.has_int64_sums, [&]<class Functor>(const Functor& functor) {
        using Sum = typename Functor::Sum;
        for_each_tile<Sum>(gemm, {kDirectTile.rows}, {kDirectTile.columns, 4},
                           [&](const Tile<Sum>& tile) { sum_tile(functor, tile); });
      });
}

}  // namespace approx::cpu
