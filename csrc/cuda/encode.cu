// Quantises or copies a tensor of any strides into the layout that a product reads.
#include <bit>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace approx::cuda {
namespace {

constexpr int kThreads = 256;

// An item is one vector of channels of one pixel. From the fastest, items run over a few pixels,
// the vectors, the groups, and the remaining pixels. The length of that first run makes a warp's
// reads and writes fall on whole sectors.
struct Items {
  unsigned count;
  int run_bits;
  Divisor vectors, groups, image_pixels, width, block;
};

struct Copy {
  __device__ Copy(const Source&, int, int) {}
  template <class Value>
  __device__ Value operator()(Value value, bool&) const {
    return value;
  }
};

struct Quantise {
  Quantiser quantiser;

  __device__ Quantise(const Source& source, int group, int image)
      : quantiser(source.scales.at(group, image), source.format) {}

  template <class Value>
  __device__ int operator()(Value value, bool& is_poisoned) const {
    is_poisoned |= !is_finite(static_cast<float>(value));
    return quantiser.code(static_cast<float>(value));
  }
};

struct Round {
  FloatFormat format;

  __device__ Round(const Source& source, int, int) : format(source.rounding) {}

  template <class Value>
  __device__ float operator()(Value value, bool&) const {
    return format.round(static_cast<float>(value));
  }
};

template <class Value, int kCount>
__device__ Vector<Value, kCount> load_channels(const Source& source, int64_t pixel, int channel) {
  using Values = Vector<Value, kCount>;
  Values values{};
  if (pixel < 0) return values;
  const Value* first =
      static_cast<const Value*>(source.data) + pixel + channel * source.channel.stride;
  const int count = static_cast<int>(source.channel.size) - channel;
  if (source.channel.stride == 1 && count >= kCount && Values::is_aligned(first)) {
    return Values::load(first);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i, first += source.channel.stride) {
    if (i < count) values[i] = *first;
  }
  return values;
}

// Where the blocks of the layout are not whole vectors, the codes are stored one by one.
template <class Convert, class Value, class Code, int kCount, bool kScatters>
__global__ __launch_bounds__(kThreads) void encode_kernel(EncodeProblem p, Items items) {
  const Source& source = p.source;
  const bool has_one_scale = source.scales.group_stride == 0 && source.scales.image_stride == 0;
  const int pixels = p.pixels();
  Convert convert(source, 0, 0);
  bool is_poisoned = false;

  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < items.count;
       item += gridDim.x * kThreads) {
    const auto [outer, vector] = items.vectors.divide(item >> items.run_bits);
    const auto [run, group] = items.groups.divide(outer);
    const int pixel = run << items.run_bits | (item & ((1 << items.run_bits) - 1));
    if (pixel >= pixels) continue;
    const auto [image, within] = items.image_pixels.divide(pixel);
    const auto [y, x] = items.width.divide(within);
    const int channel = vector * kCount;

    const int64_t at = source.locate(group, image, y, x);
    auto values = load_channels<Value, kCount>(source, at, channel);
    if constexpr (std::is_same_v<Convert, Copy> && sizeof(Value) <= 2) {
      if (at < 0 && source.has_zero_point()) {
        const auto zero = static_cast<Value>(source.scales.at(group, image).zero_point);
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] = zero;
      }
    }
    if (!has_one_scale) convert = Convert(source, group, image);
    Vector<Code, kCount> codes;
#pragma unroll
    for (int i = 0; i < kCount; ++i) codes[i] = static_cast<Code>(convert(values[i], is_poisoned));

    const int in_block = items.block.divide(channel).remainder;
    const int block_start = (group * p.padded_channels + channel - in_block) * pixels;
    Code* out = static_cast<Code*>(p.out) + (block_start + pixel * p.block + in_block);
    if constexpr (kScatters) {
      const int stride = p.block == 1 ? pixels : 1;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (channel + i < p.padded_channels) out[i * stride] = codes[i];
      }
    } else {
      codes.store(out);
    }
  }

  if (p.flags == nullptr) return;
  const bool flag = __syncthreads_or(is_poisoned);
  for (unsigned i = blockIdx.x + threadIdx.x * gridDim.x; i < kFlagBytes;
       i += gridDim.x * kThreads) {
    p.flags[i] = flag;
  }
}

template <class Convert, class Value, class Code, int kCount = 16 / sizeof(Code),
          bool kScatters = false>
void encode_as(const EncodeProblem& p) {
  if constexpr (!kScatters) {
    if (p.block % kCount != 0)
      return encode_as<Convert, Value, Code, lesser(kCount, 8), kCount <= 8>(p);
  }
  const Source& source = p.source;
  const bool reads_channels = source.channel.stride == 1 && source.channel.size > 1;
  const bool writes_channels = p.block == p.padded_channels;
  const unsigned wanted = !reads_channels || p.block == 1 ? kWarp : writes_channels ? 1 : 4;
  const unsigned run = lesser(wanted, std::bit_floor(static_cast<unsigned>(p.pixels())));
  const int vectors = ceil_div(p.padded_channels, kCount);
  const Items items{
      .count = static_cast<unsigned>(round_up(p.pixels(), run) * source.group.size * vectors),
      .run_bits = std::countr_zero(run),
      .vectors = vectors,
      .groups = source.group.size,
      .image_pixels = p.height * p.width,
      .width = p.width,
      .block = p.block};
  const unsigned blocks = lesser<unsigned>(ceil_div(items.count, kThreads), kFlagBytes);
  launch({"encode kernel", blocks, kThreads},
         encode_kernel<Convert, Value, Code, kCount, kScatters>, p, items);
}

// Planes of several groups lie like those of one group, whose channels then fill the vectors.
EncodeProblem with_merged_planes(EncodeProblem p) {
  Source& s = p.source;
  const bool is_regular =
      s.channel.size == 1 || s.group.stride == s.channel.size * s.channel.stride;
  if (p.block != 1 || s.group.size == 1 || s.scales.group_stride != 0 || !is_regular) return p;
  s.channel = {s.group.size * s.channel.size, s.group.stride / s.channel.size};
  s.group = {};
  p.padded_channels = static_cast<int>(s.channel.size);
  return p;
}

template <class Convert, class Code>
void encode_reals(const EncodeProblem& p) {
  if (p.source.dtype == Dtype::Float32) return encode_as<Convert, float, Code>(p);
  if (p.source.dtype == Dtype::Float16) return encode_as<Convert, Float16, Code>(p);
  encode_as<Convert, BFloat16, Code>(p);
}

}  // namespace

void encode(const EncodeProblem& problem) {
  const EncodeProblem p = with_merged_planes(problem);
  if (p.source.rounding.exists()) {
    if (p.source.dtype == Dtype::Float64) return encode_as<Round, double, float>(p);
    return encode_reals<Round, float>(p);
  }
  if (p.source.needs_quantising() && p.code_bytes == 2) return encode_reals<Quantise, uint16_t>(p);
  if (p.source.needs_quantising()) return encode_reals<Quantise, uint8_t>(p);
  if (p.code_bytes == 1) return encode_as<Copy, uint8_t, uint8_t>(p);
  if (p.code_bytes == 2) return encode_as<Copy, uint16_t, uint16_t>(p);
  if (p.code_bytes == 4) return encode_as<Copy, uint32_t, uint32_t>(p);
  encode_as<Copy, uint64_t, uint64_t>(p);
}

}  // namespace approx::cuda
