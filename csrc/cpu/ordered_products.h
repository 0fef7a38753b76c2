// The ordered kernel's sources of products, for a tile that is one strip of columns wide.
//
// After select(rows, columns, first, count), which names up to kPanelDepth codes of two slabs,
// row(r)(k)(lane) is a product. Lanes without a column repeat the last one, and are never stored.
#pragma once

#include <type_traits>

#include "accumulator/visit.h"
#include "cpu/compiled.h"
#include "cpu/tiles.h"
#include "multiplier/visit.h"

namespace approx::cpu {

// Codes are fetched a cache line at a time.
constexpr int kOrderedSlab = 64;

// For a table of one plane: a panel with the strip's products for every code (see panel.cpp).
class PanelProducts {
 public:
  PanelProducts(const Gemm& gemm, const Band& rows, const Band& columns)
      : routines_(gemm.routines),
        table_(gemm.multiplier.table().planes[gemm.columns.role][0]),
        base_(static_cast<int32_t>(gemm.multiplier.spec.table.base)),
        rows_(rows.count()),
        columns_(columns.count()) {
    thread_local Buffer<uint16_t> buffer;
    panel_ = buffer.reserve(kPanelDepth * kPitch);
  }

  void select(const Slab& rows, const Slab& columns, int first, int count) {
    codes_ = {rows.codes + first, rows.stride};
    Octets octets[kPanelDepth];
    routines_.find_octets(codes_.codes, static_cast<int>(codes_.stride), rows_, octets);
    for (int k = 0; k < count; ++k) {
      const uint16_t* tables[kOrderedLanes];
      for (int lane = 0; lane < kOrderedLanes; ++lane) {
        tables[lane] =
            table_[columns.codes[lesser(lane, columns_ - 1) * columns.stride + first + k]];
      }
      routines_.panel.build(tables, octets[k], panel_ + k * kPitch);
    }
  }

  auto row(int r) const {
    return [codes = codes_.codes + r * codes_.stride, panel = panel_, base = base_](int64_t k) {
      const uint16_t* entries = panel + k * kPitch + size_t{codes[k]} * kOrderedLanes;
      return [entries, base](int lane) { return base + entries[lane]; };
    };
  }

 private:
  static constexpr int64_t kPitch = panel_pitch(kOrderedLanes);

  const Routines& routines_;
  const uint16_t (*table_)[kCodes];
  int32_t base_;
  int rows_, columns_;
  uint16_t* panel_;
  Slab codes_{};
};

// For any multiplier: arrays of decoded operands, multiplied pair by pair. Sum is int64_t or float.
template <class Sum>
class PairProducts {
  static constexpr bool kIsFloat = std::is_same_v<Sum, float>;
  using Value = std::conditional_t<kIsFloat, float, int32_t>;

 public:
  PairProducts(const Gemm& gemm, const Band& /*rows*/, const Band& columns)
      : gemm_(gemm),
        dtype_(code_dtype(gemm.multiplier.spec, gemm.epilogue.dtype)),
        columns_(columns.count()) {
    const Spec& spec = gemm.multiplier.spec;
    if (spec.is_compiled()) compiled_ = compiled_pairs(spec.compiled_number);
  }

  void select(const Slab& rows, const Slab& columns, int first, int count) {
    rows_ = rows;
    first_ = first;
    count_ = count;
    for (int lane = 0; lane < kOrderedLanes; ++lane) {
      const uint8_t* codes = columns.codes + lesser(lane, columns_ - 1) * columns.stride;
      for (int k = 0; k < count; ++k) {
        operands_[gemm_.columns.role][k * kOrderedLanes + lane] =
            decode(gemm_.columns.role, codes, first + k);
      }
    }
  }

  auto row(int r) {
    const int role = gemm_.rows.role;
    for (int k = 0; k < count_; ++k) {
      std::fill_n(operands_[role] + k * kOrderedLanes, kOrderedLanes,
                  decode(role, rows_.codes + r * rows_.stride, first_ + k));
    }
    multiply(count_ * kOrderedLanes);
    return [products = products_](int k) {
      return [step = products + k * kOrderedLanes](int lane) { return step[lane]; };
    };
  }

 private:
  static constexpr int kCount = kPanelDepth * kOrderedLanes;

  Value decode(int role, const uint8_t* codes, int k) const {
    if constexpr (kIsFloat) {
      return load_real<float>(codes, dtype_, k);
    } else {
      if (dtype_ == Dtype::Int8) return codes[k];
      const uint16_t code = reinterpret_cast<const uint16_t*>(codes)[k];
      const Spec& spec = gemm_.multiplier.spec;
      return (role == kX ? spec.x : spec.w).is_signed ? static_cast<int16_t>(code) : Value{code};
    }
  }

  // One copy serves every adder.
  [[gnu::noinline]] void multiply(int count) {
    if (compiled_) return compiled_(operands_[kX], operands_[kW], count, products_);
    const auto each = [&](const auto& functor) {
      for (int i = 0; i < count; ++i) products_[i] = functor(operands_[kX][i], operands_[kW][i]);
    };
    if constexpr (kIsFloat) {
      visit_float_functor(gemm_.multiplier, [&](const auto& functor) {
        each([functor](float x, float w) { return multiply_codes(functor, x, w); });
      });
    } else {
      each(any_integer_product(gemm_.multiplier));
    }
  }

  const Gemm& gemm_;
  Dtype dtype_;
  int columns_, first_ = 0, count_ = 0;
  Pairs compiled_ = nullptr;
  Slab rows_{};
  alignas(64) Value operands_[2][kCount];
  alignas(64) Sum products_[kCount];
};

}  // namespace approx::cpu
