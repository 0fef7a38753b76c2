// Checking, describing and allocating tensors through libtorch's stable ABI.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>

#include "core/geometry.h"

namespace approx {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Throws what Python sees as a ValueError.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  // NOLINTNEXTLINE(bugprone-unintended-char-ostream-output)
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

std::string shape_of(const Tensor& tensor);
std::string name_of(ScalarType type);

// Nothing for a type that no kernel reads.
std::optional<Dtype> dtype_of(ScalarType type);

// Refuses a tensor whose elements do not lie at its strides: a sparse one, or one that was freed.
void check_readable(const Tensor& tensor, const char* name);

// The dtype of a readable tensor that must hold real values.
Dtype float_dtype(const Tensor& tensor, const char* name);

// The dtype of real values that are quantised, which is never Float64.
Dtype quantisable_dtype(const Tensor& values);

void check_same_device(const Tensor& tensor, const char* name, const Tensor& input);

// Whether the elements fill one run of memory, in any order of the dimensions.
bool is_dense(const Tensor& tensor);

Axis axis_of(const Tensor& tensor, int64_t dim);

// Dimensions [first, last) as one, if their strides allow.
std::optional<Axis> merged_axis(const Tensor& tensor, int64_t first, int64_t last);

// A tensor whose strides no kernel can follow is copied, a part at a time. This gives the halves of
// one that is too large to copy at once, cut across the first of its leading `dims` that allows it.
struct Cut {
  int64_t dim;
  Tensor first, second;
};
std::optional<Cut> cut_for_copying(const Tensor& tensor, int64_t dims);

inline std::span<const int64_t> sizes_of(const Tensor& tensor) {
  return {tensor.sizes().data(), tensor.sizes().size()};
}

// Uninitialised, on the device of `like`, and contiguous unless strides are given.
Tensor allocate(const Tensor& like, ScalarType type, std::span<const int64_t> sizes,
                std::span<const int64_t> strides = {});

// The tensor, or a copy of it. Unlike torch's, this reports a lack of memory as `allocate` does.
Tensor as_contiguous(const Tensor& tensor);

}  // namespace approx
