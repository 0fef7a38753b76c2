#include "cpu/operand.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/threads.h"

namespace approx::cpu {

bool Band::select(const Operand& operand, int group, int first, int count) {
  if (&operand == operand_ && group == group_ && first == first_ && count == count_) return false;
  const bool same_pixels = &operand == operand_ && first == first_ && count == count_;
  operand_ = &operand;
  codes_ = operand.codes + group * operand.group_bytes;
  group_ = group;
  first_ = first;
  count_ = count;
  if (same_pixels) return true;

  const Window& window = operand.window;
  const bool is_matrix = window.out_pixels.value() == 1;
  const int step = is_matrix ? window.image_pixels : window.step_x;
  for (int i = 0; i < count;) {
    const int start = window.first_pixel(first + i);
    const int x = window.out_width.divide(first + i).remainder;
    const int run = is_matrix ? count : lesser(count - i, window.out_width.value() - x);
    for (int j = 0; j < run; ++j) pixels_[i + j] = start + j * step;
    i += run;
  }
  return true;
}

// Runs are short, so they go in whole chunks. The surplus is overwritten by the next run, or falls
// into the spare chunk of the line. Only at the end of the codes must a copy be exact.
Slab Band::copy(int first, int count, int64_t k, int depth, uint8_t* buffer) const {
  const Operand& operand = *operand_;
  const int64_t stride = copy_stride(depth), pixel_bytes = operand.pixel_bytes;
  const int64_t last_pixel =
      pixels_[count_ - 1] + operand.window.tap_pixel(operand.window.taps - 1);
  const int64_t end = last_pixel * pixel_bytes + int64_t{operand.channels} * operand.code_bytes;
  const int* pixels = pixels_ + first;
  uint8_t* next = buffer;
  operand.for_each_run(k, depth, [&](int64_t offset, int64_t length) {
    const int64_t bytes = length * operand.code_bytes, padded = round_up(bytes, kChunk);
    const uint8_t* codes = codes_ + offset;
    int64_t safe = count;
    for (; safe > 0 && pixels[safe - 1] * pixel_bytes + offset + padded > end; --safe) {
      std::memcpy(next + (safe - 1) * stride, codes + pixels[safe - 1] * pixel_bytes, bytes);
    }
    uint8_t* to = next;
    for (int64_t i = 0, step = stride, scale = pixel_bytes; i < safe; ++i, to += step) {
      const uint8_t* from = codes + pixels[i] * scale;
      std::memcpy(to, from, kChunk);
      for (int64_t at = kChunk; at < padded; at += kChunk) std::memcpy(to + at, from + at, kChunk);
    }
    next += bytes;
  });
  return {buffer, stride};
}

Slab Band::view(int first, int count, int64_t k, int depth, uint8_t* buffer) const {
  const Operand& operand = *operand_;
  if (operand.window.out_pixels.value() == 1) {
    const uint8_t* start = nullptr;
    operand.for_each_run(k, depth, [&](int64_t offset, int64_t length) {
      if (length == depth) start = line(first) + offset;
    });
    if (start) return {start, operand.window.image_pixels * operand.pixel_bytes};
  }
  return copy(first, count, k, depth, buffer);
}

template <class Sum, class Value>
void Band::add_sums(Sum* sums, const Value& value) const {
  const Operand& operand = *operand_;
  const Window& window = operand.window;
  const auto total = [&value](const uint8_t* codes, int64_t length) {
    Sum sum = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; ++i) sum += static_cast<Sum>(value(codes[i]));
    return sum;
  };

  // Windows overlap, so each pixel is summed once where the pixels are few enough to keep.
  constexpr int64_t kMaxPixels = 1 << 16;
  const int count = count_, start = pixels_[0];
  const int64_t starts = pixels_[count - 1] - start + 1;
  const int64_t span = starts + window.tap_pixel(window.taps - 1);
  if (span > kMaxPixels || span >= int64_t{count} * window.taps || starts > int64_t{8} * count) {
    operand.for_each_run(0, operand.depth(), [&](int64_t offset, int64_t length) {
      for (int i = 0; i < count; ++i) sums[i] += total(line(i) + offset, length);
    });
    return;
  }

  thread_local Buffer<Sum> buffer;
  Sum* by_pixel = buffer.reserve(span + starts);
  const uint8_t* codes = line(0);
  const int64_t channels = operand.channels, pixel_bytes = operand.pixel_bytes;
  if (pixel_bytes == 1) {
    for (int64_t p = 0; p < span; ++p) by_pixel[p] = static_cast<Sum>(value(codes[p]));
  } else {
    for (int64_t p = 0; p < span; ++p) by_pixel[p] = total(codes + p * pixel_bytes, channels);
  }

  // Summing a window at every pixel, wanted or not, makes long loops that vectorise.
  Sum* by_window = by_pixel + span;
  std::copy_n(by_pixel, starts, by_window);
  for (int tap = 1; tap < window.taps; ++tap) {
    const Sum* from = by_pixel + window.tap_pixel(tap);
    for (int64_t p = 0; p < starts; ++p) by_window[p] += from[p];
  }
  for (int i = 0; i < count; ++i) sums[i] += by_window[pixels_[i] - start];
}

template <class Sum>
void Band::add_sums(RowParamArrays<Sum>& lines) const {
  const auto add_wide = [&](Sum* sums, const auto& value) {
    operand_->for_each_run(0, operand_->depth(), [&](int64_t offset, int64_t length) {
      for (int i = 0; i < count_; ++i) {
        const auto* codes = reinterpret_cast<const uint16_t*>(line(i) + offset);
        sums[i] = std::transform_reduce(codes, codes + length, sums[i], std::plus<Sum>(), value);
      }
    });
  };
  if (operand_->needs_code_sums) {
    const bool is_signed = operand_->side.format.is_signed;
    if (operand_->code_bytes == 2 && is_signed) {
      add_wide(lines.code_sum, [](uint16_t code) { return static_cast<int16_t>(code); });
    } else if (operand_->code_bytes == 2) {
      add_wide(lines.code_sum, [](uint16_t code) { return code; });
    } else if (is_signed) {
      add_sums(lines.code_sum, [](uint8_t code) { return static_cast<int8_t>(code); });
    } else {
      add_sums(lines.code_sum, [](uint8_t code) { return code; });
    }
  }
  if (const int32_t* offsets = operand_->offsets) {
    add_sums(lines.table_offset, [offsets](uint8_t code) { return offsets[code]; });
  }
  if (const int64_t* offsets = operand_->wide_offsets) {
    const int mask = operand_->code_mask;
    add_wide(lines.table_offset, [=](uint16_t code) { return offsets[code & mask]; });
  }
}

template void Band::add_sums(RowParamArrays<uint32_t>&) const;
template void Band::add_sums(RowParamArrays<int64_t>&) const;

}  // namespace approx::cpu
