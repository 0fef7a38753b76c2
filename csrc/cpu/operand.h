// One side of a product, and the reading of its codes along K.
#pragma once

#include "core/problem.h"
#include "cpu/row_params.h"
#include "multiplier/multiplier.h"

namespace approx::cpu {

// The activations or the weights. Both are read through a window, so either can be the rows.
struct Operand {
  int role;  // kX or kW
  const uint8_t* codes;
  int64_t group_bytes, pixel_bytes;
  int channels, code_bytes;
  Window window;
  OperandParams side;
  bool needs_code_sums;
  const int32_t* offsets;                 // by code, or null
  const int64_t* wide_offsets = nullptr;  // the same for codes of 16 bits, masked by code_mask
  int code_mask = 0;

  int64_t depth() const { return int64_t{window.taps} * channels; }

  // Calls visitor(offset, count) for each run of adjacent codes among k to k + count of a line.
  // The offset is in bytes from the start of the line.
  template <class Visitor>
  void for_each_run(int64_t k, int64_t count, const Visitor& visitor) const {
    auto tap = static_cast<int>(k / channels);
    int64_t channel = k % channels, start = 0, length = 0;
    for (; count > 0; ++tap, channel = 0) {
      const int64_t offset = window.tap_pixel(tap) * pixel_bytes + channel * code_bytes;
      if (length > 0 && offset != start + length * code_bytes) {
        visitor(start, length);
        length = 0;
      }
      if (length == 0) start = offset;
      const int64_t taken = lesser(count, channels - channel);
      length += taken;
      count -= taken;
    }
    if (length > 0) visitor(start, length);
  }
};

// Some values of k for some lines, as [line][k].
struct Slab {
  const uint8_t* codes;
  int64_t stride;  // in bytes
};

// The lines of an operand that one tile covers.
class Band {
 public:
  // Returns false when it held these lines already.
  bool select(const Operand& operand, int group, int first, int count);

  const Operand& operand() const { return *operand_; }
  int group() const { return group_; }
  int first() const { return first_; }
  int count() const { return count_; }
  const uint8_t* line(int i) const { return codes_ + pixels_[i] * operand_->pixel_bytes; }

  // The bytes that a buffer needs for each line of a copy of `depth` codes.
  int64_t copy_stride(int depth) const { return int64_t{depth} * operand_->code_bytes + kChunk; }

  // Codes k to k + depth of `count` lines from `first`. A view copies only if it has to.
  Slab copy(int first, int count, int64_t k, int depth, uint8_t* buffer) const;
  Slab view(int first, int count, int64_t k, int depth, uint8_t* buffer) const;

  // Adds the RowSums that the operand needs to the lines.
  template <class Sum>
  void add_sums(RowParamArrays<Sum>& lines) const;

 private:
  static constexpr int kChunk = 16;

  template <class Sum, class Value>
  void add_sums(Sum* sums, const Value& value) const;

  const Operand* operand_ = nullptr;
  const uint8_t* codes_ = nullptr;  // of the group
  int group_ = 0, first_ = 0, count_ = 0;
  int pixels_[kMaxLines];  // the first of each line, never falling
};

}  // namespace approx::cpu
