#include <algorithm>

#include "ops/backend.h"
#include "ops/operands.h"

namespace approx::ops {

Tensor quantize(const Tensor& values, const Tensor& scale, const OptionalTensor& zero_point,
                const std::string& format) {
  if (values.dim() != 2 && values.dim() != 4)
    reject("got shape ", shape_of(values), ", expected 2 or 4 dimensions");
  Source source;
  source.dtype = quantisable_dtype(values);
  source.format = format_of(format);
  const auto [bits, is_signed] = source.format;
  source.image = axis_of(values, 0);
  source.channel = axis_of(values, 1);
  if (values.dim() == 4) {
    source.y = axis_of(values, 2);
    source.x = axis_of(values, 3);
  }
  const int64_t images = source.image.size, channels = source.channel.size;
  const int64_t length = source.y.size * source.x.size * channels;
  const int64_t strides[] = {length, 1, source.x.size * channels, channels};
  const auto dims = static_cast<size_t>(values.dim());
  const Backend backend(values);
  const int code_bytes = bits > 8 ? 2 : 1;
  const ScalarType bytes = is_signed ? ScalarType::Char : ScalarType::Byte;
  Tensor out =
      allocate(values, bits > 8 ? ScalarType::Short : bytes, sizes_of(values), {strides, dims});
  if (out.numel() == 0) return out;
  if (length > kLargestCount) {
    reject("a weight's row has ", length, " values, and the limit is ", kLargestCount);
  }

  const Scales all =
      OperandArguments{"an operand", values, scale, zero_point, format}.scales(1, images);
  for (int64_t first = 0, step = kLargestCount / length; first < images; first += step) {
    source.data = static_cast<const char*>(values.const_data_ptr()) +
                  first * source.image.stride * size_of(source.dtype);
    source.image.size = std::min(step, images - first);
    source.scales = all.from(0, first);
    backend.encode({source, static_cast<int>(source.y.size), static_cast<int>(source.x.size),
                    static_cast<int>(channels), static_cast<int>(channels), code_bytes,
                    static_cast<char*>(out.mutable_data_ptr()) + first * length * code_bytes,
                    nullptr});
  }
  return out;
}

}  // namespace approx::ops
