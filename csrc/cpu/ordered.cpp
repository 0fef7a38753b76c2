// The ordered kernel: sums that pass through a modelled adder, one step of K after another.
//
// Vectors run along a strip of columns. For a few k, a source lays out the products of that strip,
// and the sums of each row then take them in order.
#include <mutex>
#include <vector>

#include "accumulator/reduction.h"
#include "cpu/ordered_products.h"

namespace approx::cpu {
namespace {

// A user's circuit of more than 8 bits, which its library runs on whole arrays.
struct CompiledAdder : ExactChunks<int64_t> {
  Pairs pairs;
  int64_t mask;

  void add(const Sum (&s)[kOrderedLanes], Sum (&p)[kOrderedLanes]) const {
    int32_t a[kOrderedLanes], b[kOrderedLanes];
    Sum low[kOrderedLanes];
    for (int i = 0; i < kOrderedLanes; ++i) {
      a[i] = static_cast<int32_t>(s[i] & mask);
      b[i] = static_cast<int32_t>(p[i] & mask);
    }
    pairs(a, b, kOrderedLanes, low);
    for (int i = 0; i < kOrderedLanes; ++i) p[i] = (s[i] & ~mask) + (p[i] & ~mask) + low[i];
  }
};

// Steps first to first + count of every row of a tile. They lie within one chunk.
template <class Adder, class Source>
struct Steps {
  using Sum = typename Adder::Sum;

  const Adder& adder;
  const Schedule& schedule;
  Source& source;
  Reduction<Sum, kOrderedLanes>* reductions;
  int rows, first, count;

  void run() const {
    const Adder own = adder;
    for (int r = 0; r < rows; ++r) {
      const auto products = source.row(r);
      Sum(&running)[kOrderedLanes] = reductions[r].slots[0];
      Sum values[kOrderedLanes];
      if constexpr (!std::is_same_v<Adder, CompiledAdder>) {
        if (schedule.tree_levels == 0) {  // Then the sums stay in registers.
          for (int i = 0; i < kOrderedLanes; ++i) values[i] = running[i];
          for (int k = 0; k < count; ++k) {
            const auto step = products(k);
            asm volatile("");  // g++ would otherwise jam two steps into a loop that stays scalar.
            for (int i = 0; i < kOrderedLanes; ++i) values[i] = own(values[i], step(i));
          }
          for (int i = 0; i < kOrderedLanes; ++i) running[i] = values[i];
          continue;
        }
      }
      for (int k = 0; k < count; ++k) {
        const auto step = products(k);
        for (int i = 0; i < kOrderedLanes; ++i) values[i] = step(i);
        reductions[r].add(own, schedule, first + k, values);
      }
    }
  }

#ifdef __x86_64__
  [[gnu::target("avx2"), gnu::flatten]] void run_with_avx2() const { run(); }
#endif

  void run([[maybe_unused]] Isa isa) const {
#ifdef __x86_64__
    if (isa >= Isa::Avx2) return run_with_avx2();
#endif
    run();
  }
};

// Codes first to first + count of the band's lines, in the schedule's order.
Slab gather(const Band& band, const Schedule& schedule, int first, int count,
            Buffer<uint8_t>& buffer) {
  const Operand& operand = band.operand();
  const int64_t stride = band.copy_stride(kOrderedSlab);
  uint8_t* copy = buffer.reserve(band.count() * stride);
  const bool is_stored_order = schedule.channels_last || operand.window.taps == 1;
  if (is_stored_order && first + count <= schedule.depth) {
    return band.copy(0, band.count(), first, count, copy);
  }
  int64_t offsets[kOrderedSlab];
  for (int k = 0; k < count; ++k) {
    const auto [tap, channel] = schedule.place(first + k);
    offsets[k] =
        operand.window.tap_pixel(tap) * operand.pixel_bytes + int64_t{channel} * operand.code_bytes;
  }
  for (int i = 0; i < band.count(); ++i) {
    const uint8_t* line = band.line(i);
    uint8_t* to = copy + i * stride;
    if (const int64_t bytes = operand.code_bytes; bytes > 1) {
      for (int k = 0; k < count; ++k) std::memcpy(to + k * bytes, line + offsets[k], bytes);
    } else {
      for (int k = 0; k < count; ++k) to[k] = line[offsets[k]];
    }
  }
  return {copy, stride};
}

template <class Source, class Adder, class Total>
void sum_tile(const Gemm& gemm, const Schedule& schedule, const Adder& adder, Isa isa,
              const Tile<Total>& tile) {
  thread_local Buffer<Reduction<typename Adder::Sum, kOrderedLanes>> reduction_buffer;
  thread_local Buffer<uint8_t> row_buffer, column_buffer;
  const int rows = tile.rows.count();
  auto* reductions = reduction_buffer.reserve(rows);
  for (int r = 0; r < rows; ++r) reductions[r].start();

  Source source(gemm, tile.rows, tile.columns);
  int chunk_end = schedule.chunk;
  for (int slab = 0; slab < schedule.steps; slab += kOrderedSlab) {
    const int slab_end = lesser(slab + kOrderedSlab, schedule.steps);
    const Slab row_codes = gather(tile.rows, schedule, slab, slab_end - slab, row_buffer);
    const Slab column_codes = gather(tile.columns, schedule, slab, slab_end - slab, column_buffer);
    for (int k = slab; k < slab_end;) {
      const int count = lesser(lesser(slab_end, chunk_end) - k, kPanelDepth);
      source.select(row_codes, column_codes, k - slab, count);
      Steps<Adder, Source>{adder, schedule, source, reductions, rows, k, count}.run(isa);
      k += count;
      if (k != chunk_end) continue;
      for (int r = 0; r < rows; ++r) reductions[r].finish_chunk(adder, tile.sums + r * tile.stride);
      chunk_end = schedule.next_chunk_end(chunk_end);
    }
  }
}

// Float sums of integers that are no longer finite. The epilogue writes a stand-in for each first.
class Overflows {
 public:
  void take_from(const Tile<int64_t>& tile) {
    const std::scoped_lock lock(mutex_);
    for (int r = 0; r < tile.rows.count(); ++r) {
      for (int c = 0; c < tile.columns.count(); ++c) {
        int64_t& sum = tile.sums[r * tile.stride + c];
        if (RoundedIntegerAdder::is_finite(sum)) continue;
        found_.push_back({std::exchange(sum, 0), tile.rows.group(), tile.rows.first() + r,
                          tile.columns.first() + c});
      }
    }
  }

  void store(const Gemm& gemm) const {
    for (const auto& [sum, group, row, column] : found_) {
      store_overflow(gemm.epilogue, sum, gemm.rows.side.params<int64_t>(group, row),
                     gemm.columns.side.params<int64_t>(group, column));
    }
  }

 private:
  struct Output {
    int64_t sum;
    int group, row, column;
  };

  std::mutex mutex_;
  std::vector<Output> found_;
};

}  // namespace

void ordered(const Gemm& gemm, const Problem& problem, const OrderedSettings& settings) {
  const Accumulator& accumulator = problem.accumulator;
  const Schedule schedule(problem);
  const Extent columns{kOrderedLanes, kOrderedLanes};
  if (settings.has_panel) {
    return visit_integer_adder<int32_t>(accumulator, [&](const auto& adder) {
      for_each_tile<uint32_t>(gemm, {kMaxLines}, columns, [&](const Tile<uint32_t>& tile) {
        sum_tile<PanelProducts>(gemm, schedule, adder, settings.isa, tile);
      });
    });
  }

  Overflows overflows;
  const auto run = [&]<class Adder>(const Adder& adder) {
    using Sum = typename Adder::Sum;
    for_each_tile<Sum>(gemm, {128}, columns, [&](const Tile<Sum>& tile) {
      sum_tile<PairProducts<Sum>>(gemm, schedule, adder, settings.isa, tile);
      if constexpr (std::is_same_v<Adder, RoundedIntegerAdder>) overflows.take_from(tile);
    });
  };
  if (gemm.multiplier.spec.is_float()) return run(FloatAdder(accumulator));
  if (accumulator.kind == AdderKind::Compiled) {
    const Pairs pairs = compiled_pairs(accumulator.compiled_number);
    return run(CompiledAdder{{}, pairs, (int64_t{1} << accumulator.bits) - 1});
  }
  visit_integer_adder<int64_t>(accumulator, run);
  overflows.store(gemm);
}

}  // namespace approx::cpu
