// The factored kernel. Each code expands into its factors, one to a term, and what remains is an
// ordinary integer matrix product with K times as many terms along its inner side.
#include <utility>
#include <vector>

#include "cpu/tiles.h"
#include "cpu/vectors.h"
#include "multiplier/limbs.h"

namespace approx::cpu {
namespace {

// A line has room for the surplus of its last copy. Its stride is an odd number of cache lines.
constexpr int kLargestCopy = 2 * kMaxTerms;
constexpr int64_t kLineWords = kFactoredWords + 48;
static_assert(4 * (kLineWords - kFactoredWords) >= kLargestCopy);

// Turns codes into their factors, as [k][term] with no gaps.
class Expander {
 public:
  Expander(const Gemm& gemm, int role, int bias) {
    const int terms = gemm.multiplier.spec.table.factors.terms;
    const int factor_bytes = gemm.routines.factored.factor_bytes;
    step_ = terms * factor_bytes;
    copy_ = lesser<int>(kLargestCopy,
                        static_cast<int>(std::bit_ceil(greater(4U, static_cast<unsigned>(step_)))));
    factors_.resize(size_t{kCodes} * copy_);
    for (int term = 0; term < terms; ++term) {
      const auto& words = gemm.multiplier.table().factors.terms[role][term / 4];
      uint8_t* to = factors_.data() + int64_t{term} * factor_bytes;
      for (int code = 0; code < kCodes; ++code, to += copy_) {
        const int factor = words[code][term % 4] + bias;
        to[factor_bytes - 1] = static_cast<uint8_t>(factor >> 8);
        to[0] = static_cast<uint8_t>(factor);
      }
    }
  }

  int bytes_per_code() const { return step_; }

  // Fills `words` words of each line, with zeros after the factors.
  void operator()(Slab slab, int lines, int depth, int words, uint32_t* out) const {
    switch (copy_) {
      case 4:
        return expand<4>(slab, lines, depth, words, out);
      case 8:
        return expand<8>(slab, lines, depth, words, out);
      case 16:
        return expand<16>(slab, lines, depth, words, out);
      case 32:
        return expand<32>(slab, lines, depth, words, out);
      case 64:
        return expand<64>(slab, lines, depth, words, out);
      default:
        return expand<kLargestCopy>(slab, lines, depth, words, out);
    }
  }

 private:
  // Every copy has a fixed size, and the next one overwrites its surplus.
  template <size_t kCopy>
  void expand(Slab slab, int lines, int depth, int words, uint32_t* out) const {
    const uint8_t* factors = factors_.data();
    const int64_t step = step_, spare = int64_t{4} * words - depth * step;
    for (int line = 0; line < lines; ++line) {
      const uint8_t* codes = slab.codes + line * slab.stride;
      auto* to = reinterpret_cast<uint8_t*>(out + line * kLineWords);
#pragma GCC unroll 8
      for (int k = 0; k < depth; ++k, to += step)
        std::memcpy(to, factors + codes[k] * kCopy, kCopy);
      if (spare > 0) std::memset(to, 0, spare);
    }
  }

  int step_, copy_;
  std::vector<uint8_t> factors_;
};

// The same for a wide multiplier's terms `first` to `first + count`, which lie in one group. Their
// table is too large to rearrange for each call, so it is read where it lies.
class LimbExpander {
 public:
  LimbExpander(const Gemm& gemm, const Operand& operand, int bias, int first, int count)
      : factors_(limb_tables(gemm.multiplier).terms[operand.role] +
                 int64_t{first / kLimbGroup} * (operand.code_mask + 1) * kLimbGroup +
                 first % kLimbGroup),
        mask_(operand.code_mask),
        bias_(bias),
        factor_bytes_(gemm.routines.factored.factor_bytes),
        step_(count * factor_bytes_) {}

  int bytes_per_code() const { return step_; }

  void operator()(Slab slab, int lines, int depth, int words, uint32_t* out) const {
    if (factor_bytes_ == 1) return expand<uint8_t>(slab, lines, depth, words, out);
    expand<uint16_t>(slab, lines, depth, words, out);
  }

 private:
  // A whole group is read from `first` on. After the last code's terms come the offsets.
  template <class Factor>
  void expand(Slab slab, int lines, int depth, int words, uint32_t* out) const {
    const int8_t* factors = factors_;
    const int64_t mask = mask_, step = step_, spare = int64_t{4} * words - depth * step;
    const auto bias = static_cast<Factor>(bias_);
    for (int line = 0; line < lines; ++line) {
      const auto* codes = reinterpret_cast<const uint16_t*>(slab.codes + line * slab.stride);
      auto* to = reinterpret_cast<uint8_t*>(out + line * kLineWords);
      for (int k = 0; k < depth; ++k, to += step) {
        Vector<int8_t, kLimbGroup> group;
        std::memcpy(&group, factors + (codes[k] & mask) * kLimbGroup, sizeof group);
        const auto widened = __builtin_convertvector(group, Vector<Factor, kLimbGroup>) + bias;
        std::memcpy(to, &widened, sizeof widened);
      }
      if (spare > 0) std::memset(to, 0, spare);
    }
  }

  const int8_t* factors_;
  int mask_, bias_, factor_bytes_, step_;
};

template <class Expand>
class FactoredKernel {
 public:
  FactoredKernel(const Gemm& gemm, Expand rows, Expand columns)
      : routines_(gemm.routines.factored), rows_(std::move(rows)), columns_(std::move(columns)) {}

  void operator()(const Tile<uint32_t>& tile, int64_t first, int64_t depth) const {
    const int step = rows_.bytes_per_code();
    if (step == 0) return;
    thread_local Buffer<uint8_t> code_buffer;
    thread_local Buffer<uint32_t> row_buffer, line_buffer, strip_buffer;
    const int rows = tile.rows.count(), columns = tile.columns.count(), width = routines_.width;
    const int padded_rows = round_up(rows, routines_.row_step), slab = 4 * kFactoredWords / step;
    uint8_t* copy = code_buffer.reserve(greater(rows, width) * tile.rows.copy_stride(slab));
    uint32_t* row_words = row_buffer.reserve(padded_rows * kLineWords);
    uint32_t* lines = line_buffer.reserve(width * kLineWords);
    uint32_t* strip = strip_buffer.reserve(int64_t{width} * kFactoredWords);

    // Rows and columns past the end keep old words, and their sums are never stored.
    for (int64_t k = 0; k < depth; k += slab) {
      const auto count = static_cast<int>(lesser<int64_t>(slab, depth - k));
      const int words = round_up(ceil_div(count * step, 4), routines_.word_step);
      rows_(tile.rows.view(0, rows, first + k, count, copy), rows, count, words, row_words);
      for (int c = 0; c < columns; c += width) {
        const int filled = lesser(width, columns - c);
        columns_(tile.columns.view(c, filled, first + k, count, copy), filled, count, words, lines);
        transpose(lines, kLineWords, filled, words, strip, width);
        routines_.add({.rows = row_words,
                       .columns = strip,
                       .sums = tile.sums + c,
                       .row_count = padded_rows,
                       .words = words,
                       .row_stride = kLineWords,
                       .sum_stride = tile.stride});
      }
    }
  }

 private:
  const FactoredRoutines& routines_;
  Expand rows_, columns_;
};

// Each run's terms, a group at a time, are a product of their own with a weight of 2^shift.
void factored_limbs(Gemm gemm, Extent rows, Extent columns) {
  const Spec& spec = gemm.multiplier.spec;
  for (Operand* operand : {&gemm.rows, &gemm.columns}) {
    const bool is_x = operand->role == kX;
    operand->code_mask = (1 << (is_x ? spec.x : spec.w).bits) - 1;
    if (is_x ? spec.limbs.has_x_offset : spec.limbs.has_w_offset) {
      operand->wide_offsets = limb_tables(gemm.multiplier).offsets[operand->role];
    }
  }
  const int row_bias = gemm.routines.factored.row_bias;
  for_each_tile<int64_t>(gemm, rows, columns, [&](const Tile<int64_t>& tile) {
    int first = 0;
    for (const auto& [shift, terms] : spec.limbs.runs) {
      for (const int end = first + terms; first < end;) {
        const int count = lesser(end, round_up(first + 1, kLimbGroup)) - first;
        const FactoredKernel kernel(gemm, LimbExpander(gemm, gemm.rows, row_bias, first, count),
                                    LimbExpander(gemm, gemm.columns, 0, first, count));
        add_in_rounds(tile, int64_t{1} << shift, kernel);
        first += count;
      }
    }
  });
}

}  // namespace

void factored(Gemm gemm) {
  const FactoredRoutines& routines = gemm.routines.factored;
  const Extent rows{kFactoredTile.rows, routines.row_step},
      columns{kFactoredTile.columns, routines.width};
  if (gemm.multiplier.spec.limbs.exists()) return factored_limbs(gemm, rows, columns);

  const FactorSpec& spec = gemm.multiplier.spec.table.factors;
  for (Operand* operand : {&gemm.rows, &gemm.columns}) {
    if (operand->role == kX ? spec.has_x_offset : spec.has_w_offset) {
      operand->offsets = gemm.multiplier.table().factors.offsets[operand->role];
    }
  }
  const FactoredKernel kernel(gemm, Expander(gemm, gemm.rows.role, routines.row_bias),
                              Expander(gemm, gemm.columns.role, 0));
  if (gemm.has_int64_sums) {
    for_each_tile<int64_t>(gemm, rows, columns,
                           [&](const Tile<int64_t>& tile) { add_in_rounds(tile, 1, kernel); });
  } else {
    for_each_tile<uint32_t>(gemm, rows, columns,
                            [&](const Tile<uint32_t>& tile) { kernel(tile, 0, gemm.depth()); });
  }
}

}  // namespace approx::cpu
