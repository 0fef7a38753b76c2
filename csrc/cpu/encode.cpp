// Lays a tensor out as codes. Values are converted in the order in which they lie in memory, so
// that the conversion runs on whole vectors, and only the codes are rearranged.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/loops.h"
#include "cpu/threads.h"

namespace approx::cpu {
namespace {

constexpr int64_t kTaskValues = 1 << 14;

template <class Visitor>
void visit_size(int bytes, const Visitor& visitor) {
  if (bytes == 1) return visitor(uint8_t{});
  if (bytes == 2) return visitor(uint16_t{});
  if (bytes == 4) return visitor(uint32_t{});
  visitor(uint64_t{});
}

// Copies `count` elements between strided arrays. Strides count elements.
void copy_elements(int bytes, const uint8_t* from, int64_t from_stride, int64_t count, uint8_t* to,
                   int64_t to_stride) {
  if (from_stride == 1 && to_stride == 1) {
    std::memcpy(to, from, count * bytes);
    return;
  }
  visit_size(bytes, [=](auto type) {
    constexpr int64_t kSize = sizeof type;
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
    }
  });
}

void round_values(const void* values, Dtype dtype, int64_t count, FloatFormat format,
                  float* codes) {
  visit_float(dtype, [=](auto type) {
    const auto* typed = static_cast<const decltype(type)*>(values);
    for (int64_t i = 0; i < count; ++i) codes[i] = format.round(static_cast<float>(typed[i]));
  });
}

// Turns runs of a source into codes. It is used by one thread.
class Converter {
 public:
  Converter(const EncodeProblem& problem, const Routines& routines)
      : source_(problem.source),
        routines_(routines),
        code_bytes_(problem.code_bytes),
        quantises_(problem.source.needs_quantising()) {}

  void select(int64_t group, int64_t image) {
    if (!source_.scales.data || source_.scales.index(group, image) == selected_) return;
    selected_ = source_.scales.index(group, image);
    quantiser_ = Quantiser(source_.scales.at(group, image), source_.format);
  }

  // Fills `bytes` with the code of a real zero.
  void pad(uint8_t* codes, int64_t bytes) const {
    const int zero = static_cast<int>(quantiser_.zero);
    if (code_bytes_ == 2) {
      std::fill_n(reinterpret_cast<uint16_t*>(codes), bytes / 2, zero);
    } else {
      std::memset(codes, zero, bytes);
    }
  }

  bool all_finite() const { return all_finite_; }

  void convert(int64_t index, int64_t stride, int64_t count, uint8_t* codes) {
    const int bytes = size_of(source_.dtype);
    const uint8_t* values = static_cast<const uint8_t*>(source_.data) + index * bytes;
    if (!quantises_ && !source_.rounding.exists()) {
      return copy_elements(bytes, values, stride, count, codes, 1);
    }
    if (stride == 1) return convert_run(values, count, codes);
    constexpr int64_t kBatch = 256;
    alignas(64) uint8_t batch[kBatch * sizeof(double)];
    for (int64_t i = 0; i < count; i += kBatch) {
      const int64_t taken = lesser(kBatch, count - i);
      copy_elements(bytes, values + i * stride * bytes, stride, taken, batch, 1);
      convert_run(batch, taken, codes + i * code_bytes_);
    }
  }

 private:
  void convert_run(const void* values, int64_t count, uint8_t* codes) {
    if (!quantises_) {
      round_values(values, source_.dtype, count, source_.rounding, reinterpret_cast<float*>(codes));
    } else if (code_bytes_ == 2) {
      all_finite_ &= loops::quantise(values, source_.dtype, count, quantiser_,
                                     reinterpret_cast<uint16_t*>(codes));
    } else {
      all_finite_ &= routines_.quantise(values, source_.dtype, count, quantiser_, codes);
    }
  }

  const Source& source_;
  const Routines& routines_;
  int code_bytes_;
  bool quantises_, all_finite_ = true;
  int64_t selected_ = -1;  // the index of the quantiser's scale
  Quantiser quantiser_{QuantParams{}, CodeFormat{}};
};

// Some consecutive padded pixels of one group, with the channels of one block.
struct Part {
  int64_t group, first_channel, channels, first_pixel, pixels;
  uint8_t* out;  // of the first pixel
};

// Consecutive padded pixels that are all padding, or all evenly spaced in the source.
struct Stretch {
  int64_t image, pixels;
  int64_t index;  // of the first in the source, or -1 for padding
  int64_t stride;
};

class Encoder {
 public:
  Encoder(const EncodeProblem& problem, const Routines& routines)
      : problem_(problem),
        source_(problem.source),
        converter_(problem, routines),
        image_pixels_(int64_t{problem.height} * problem.width),
        width_(problem.width),
        pixel_bytes_(int64_t{problem.block} * problem.code_bytes) {
    const bool is_unpadded = source_.top == 0 && source_.left == 0 &&
                             problem.width == source_.x.size && problem.height <= source_.y.size;
    const bool one_scale = !problem.source.needs_quantising() || source_.scales.image_stride == 0;
    joins_images_ = is_unpadded && image_pixels_.value() == 1 && one_scale;
    joins_rows_ = is_unpadded && source_.y.stride == source_.x.size * source_.x.stride;
  }

  bool all_finite() const { return converter_.all_finite(); }

  void encode(const Part& part) {
    int count = 0;
    int64_t filled = 0;
    for (int64_t pixel = 0; pixel < part.pixels;) {
      Stretch stretch = stretch_at(part, pixel);
      uint8_t* out = part.out + pixel * pixel_bytes_;
      const bool by_pixel = source_.channel.stride == 1 && part.channels > 1;
      if (stretch.index >= 0 && !by_pixel) stretch.pixels = lesser(stretch.pixels, kPlane);
      pixel += stretch.pixels;

      // Rows that follow each other in the source are converted together, padding or not.
      if (count > 0 &&
          (stretch.image != held_[0].image ||
           (stretch.index >= 0 && (stretch.index != held_[0].index + filled * held_[0].stride ||
                                   filled + stretch.pixels > kPlane || count == kMaxHeld)))) {
        encode_planes(part, count, filled);
        count = 0;
        filled = 0;
      }
      converter_.select(part.group, stretch.image);
      if (stretch.index < 0) {
        converter_.pad(out, stretch.pixels * pixel_bytes_);
      } else if (by_pixel || (stretch.pixels == 1 && image_pixels_.value() == 1)) {
        encode_pixels(part, stretch, out);
      } else {
        held_[count] = stretch;
        held_out_[count++] = out;
        filled += stretch.pixels;
      }
    }
    if (count > 0) encode_planes(part, count, filled);
  }

 private:
  // Pixels and channels that are converted before they are rearranged.
  static constexpr int64_t kPlane = 256, kBytes = 8192;
  static constexpr int kMaxHeld = 64;

  Stretch stretch_at(const Part& part, int64_t pixel) const {
    const auto image = image_pixels_.divide(static_cast<int>(part.first_pixel + pixel));
    const auto y = width_.divide(image.remainder);
    const int64_t left = part.pixels - pixel, x = y.remainder - source_.left;
    int64_t index = source_.locate(part.group, image.quotient, y.quotient, y.remainder);
    int64_t pixels = problem_.width - y.remainder;
    if (index < 0)
      return {image.quotient, lesser(left, x < 0 ? lesser(pixels, -x) : pixels), -1, 0};
    index += part.first_channel * source_.channel.stride;
    if (joins_images_) return {image.quotient, left, index, source_.image.stride};
    pixels =
        joins_rows_ ? image_pixels_.value() - image.remainder : lesser(pixels, source_.x.size - x);
    return {image.quotient, lesser(left, pixels), index, source_.x.stride};
  }

  // For a source whose channels are last.
  void encode_pixels(const Part& part, const Stretch& stretch, uint8_t* out) {
    const int64_t stride = source_.channel.stride;
    if (part.channels == problem_.block && stretch.stride == part.channels * stride) {
      return converter_.convert(stretch.index, stride, stretch.pixels * part.channels, out);
    }
    for (int64_t p = 0; p < stretch.pixels; ++p) {
      converter_.convert(stretch.index + p * stretch.stride, stride, part.channels,
                         out + p * pixel_bytes_);
    }
  }

  // For a source whose channels are planes: converts the held stretches, a few planes at a time.
  void encode_planes(const Part& part, int count, int64_t pixels) {
    const int bytes = problem_.code_bytes;
    const int64_t plane_bytes = pixels * bytes, batch = kBytes / plane_bytes & ~3;
    const int64_t stride = held_[0].stride, channel_stride = source_.channel.stride;
    alignas(64) uint8_t planes[kBytes];
    for (int64_t first = 0; first < part.channels; first += batch) {
      const int64_t channels = lesser(batch, part.channels - first);
      const int64_t index = held_[0].index + first * channel_stride;
      if (channel_stride == pixels * stride) {
        converter_.convert(index, stride, channels * pixels, planes);
      } else {
        for (int64_t c = 0; c < channels; ++c) {
          converter_.convert(index + c * channel_stride, stride, pixels, planes + c * plane_bytes);
        }
      }

      int64_t c = 0;
      for (; bytes == 1 && c + 4 <= channels; c += 4) {
        uint8_t fours[kPlane][4];
        for (int64_t p = 0; p < pixels; ++p) {
          for (int i = 0; i < 4; ++i) fours[p][i] = planes[(c + i) * pixels + p];
        }
        scatter<4>(fours[0], count, first + c);
      }
      visit_size(bytes, [&](auto type) {
        for (; c < channels; ++c) {
          scatter<sizeof type>(planes + c * plane_bytes, count, (first + c) * bytes);
        }
      });
    }
  }

  // Writes kSize bytes at `offset` in every held pixel.
  template <int64_t kSize>
  void scatter(const uint8_t* from, int count, int64_t offset) const {
    const int64_t step = pixel_bytes_;
    for (int s = 0; s < count; ++s) {
      const int64_t pixels = held_[s].pixels;
      uint8_t* to = held_out_[s] + offset;
      if (step == kSize) {
        std::memcpy(to, from, pixels * kSize);
      } else {
        for (int64_t p = 0; p < pixels; ++p) std::memcpy(to + p * step, from + p * kSize, kSize);
      }
      from += pixels * kSize;
    }
  }

  const EncodeProblem& problem_;
  const Source& source_;
  Converter converter_;
  Divisor image_pixels_, width_;
  int64_t pixel_bytes_;
  bool joins_images_, joins_rows_;
  Stretch held_[kMaxHeld];
  uint8_t* held_out_[kMaxHeld];
};

}  // namespace

void encode(const EncodeProblem& problem, Isa isa) {
  const Routines& routines = routines_for(isa);
  const Source& source = problem.source;
  const int64_t pixels = problem.pixels(), block = problem.block;
  const int64_t blocks = ceil_div(int64_t{problem.padded_channels}, block);
  // Planes are read in runs of a part's pixels, which must not be too short.
  const int64_t part_pixels =
      greater<int64_t>(source.channel.stride == 1 ? 1 : 256, ceil_div(kTaskValues, block));
  const int64_t parts = ceil_div(pixels, part_pixels), planes = source.group.size * blocks;
  const int threads = threads_for(static_cast<double>(planes * pixels * block));

  std::atomic<bool> all_finite = true;
  run_workers(planes * parts, threads, [&](Tasks& tasks) {
    Encoder encoder(problem, routines);
    for (int64_t task = 0; take(tasks, task);) {
      const int64_t plane = task / parts, pixel = task % parts * part_pixels;
      const int64_t channel = plane % blocks * block;
      const int64_t offset = (plane * pixels + pixel) * block * problem.code_bytes;
      encoder.encode({.group = plane / blocks,
                      .first_channel = channel,
                      .channels = std::clamp<int64_t>(source.channel.size - channel, 0, block),
                      .first_pixel = pixel,
                      .pixels = lesser(part_pixels, pixels - pixel),
                      .out = static_cast<uint8_t*>(problem.out) + offset});
    }
    if (!encoder.all_finite()) all_finite = false;
  });
  if (problem.flags) std::memset(problem.flags, all_finite ? 0 : 1, kFlagBytes);
}

}  // namespace approx::cpu
