// What a fused layer does to its outputs after the epilogue: the residual add, the activation and
// the next layer's quantiser. Every step is a float32 operation that both devices round alike.
#pragma once

#include "core/quantiser.h"

namespace approx {

struct Activation {
  enum class Kind : uint8_t {
    Clamp,      // to [numbers[0], numbers[1]]
    HardSwish,  // x * clamp(x + 3, 0, 6) * (1 / 6)
    Gate        // x / (1 + 2^(x * P(x^2))), which is GELU or SiLU; `numbers` are P's, from x^0 up
  };
  static constexpr int kNumbers = 5;

  Kind kind = Kind::Clamp;
  float numbers[kNumbers] = {};

  // The kind is chosen once, so that the loops vectorise or interleave.
  template <int kCount>
  AL_HOST_DEVICE void apply(float (&values)[kCount]) const {
    const auto each = [&](const auto& function) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
      for (int i = 0; i < kCount; ++i) values[i] = function(values[i]);
    };
    if (kind == Kind::Clamp) return each([&](float x) { return clamp(x, numbers[0], numbers[1]); });
    if (kind == Kind::HardSwish)
      return each([](float x) { return x * clamp(x + 3, 0, 6) * (1 / 6.F); });
    each([&](float x) { return divide(x, 1 + power_of_two(x * polynomial(lesser(x * x, 32.F)))); });
  }

 private:
  AL_HOST_DEVICE static float clamp(float x, float low, float high) {
#ifdef __CUDA_ARCH__
    return fminf(fmaxf(x, low), high);
#else
    return lesser(high, greater(low, x));
#endif
  }

  // Correctly rounded, for a divisor from 1 to 2^61. A GPU's own division takes the same steps, but
  // with a branch for other divisors, which keeps the divisions of a loop from overlapping.
  AL_HOST_DEVICE static float divide(float x, float divisor) {
#ifdef __CUDA_ARCH__
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
    reciprocal = fmaf(reciprocal, fmaf(-divisor, reciprocal, 1), reciprocal);
    const float estimate = x * reciprocal;
    return fmaf(fmaf(-divisor, estimate, x), reciprocal, estimate);
#else
    return x / divisor;
#endif
  }

  AL_HOST_DEVICE float polynomial(float t) const {
    return numbers[0] + t * (numbers[1] + t * (numbers[2] + t * (numbers[3] + t * numbers[4])));
  }

  // Within 6e-6. The devices' own exponentials differ in their last bits.
  AL_HOST_DEVICE static float power_of_two(float exponent) {
    constexpr float kRounder = 0x1.8p23F;
    const float x = clamp(exponent, -60, 60), shifted = x + kRounder, f = x - (shifted - kRounder);
    const float power =
        1 + f * (0.69312420F + f * (0.24022649F + f * (0.055906425F + f * 0.0096663685F)));
    return bit_cast<float>(bit_cast<uint32_t>(power) + (bit_cast<uint32_t>(shifted) << 23));
  }
};

// The residual, the values and the codes all have the layout of the contraction's output.
struct Tail {
  Dtype dtype = Dtype::Float32;    // of the residual and the values; never Float64
  const void* residual = nullptr;  // this, `values` and `codes` may each be null
  Activation activation;
  void* values = nullptr;
  uint8_t* codes = nullptr;
  Scales scales{};  // one, for the codes
  CodeFormat format{};
  // Codes cannot hold NaN or Inf, so one that reaches the activation makes this NaN instead.
  float* non_finite = nullptr;

  AL_HOST_DEVICE Quantiser quantiser() const {
    return {codes ? scales.at(0, 0) : QuantParams{}, format};
  }
};

// The tail as a pass of its own, after a kernel that has none.
struct TailProblem {
  Tail tail;
  const float* outputs;
  int64_t count;
};

// What a fused layer adds to a GEMM.
struct Fusion {
  const Tail* tail = nullptr;     // for a plan that applies_tail
  const void* w_terms = nullptr;  // the weights as expand() writes them for Shape::expanded_tile
};

}  // namespace approx
