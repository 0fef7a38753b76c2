#include "ops/tensors.h"

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/stableivalue_conversions.h>

#include <algorithm>
#include <vector>

#include "core/debug.h"

namespace approx {
namespace {

struct KnownType {
  ScalarType type;
  const char* name;
  Dtype dtype;
  int32_t (*shim_code)();
};

constexpr KnownType kKnownTypes[] = {
    {ScalarType::Float, "float32", Dtype::Float32, aoti_torch_dtype_float32},
    {ScalarType::Byte, "uint8", Dtype::Int8, aoti_torch_dtype_uint8},
    {ScalarType::Char, "int8", Dtype::Int8, aoti_torch_dtype_int8},
    {ScalarType::Short, "int16", Dtype::Int16, aoti_torch_dtype_int16},
    {ScalarType::Int, "int32", Dtype::Int32, aoti_torch_dtype_int32},
    {ScalarType::Long, "int64", Dtype::Int64, aoti_torch_dtype_int64},
    {ScalarType::Half, "float16", Dtype::Float16, aoti_torch_dtype_float16},
    {ScalarType::BFloat16, "bfloat16", Dtype::BFloat16, aoti_torch_dtype_bfloat16},
    {ScalarType::Double, "float64", Dtype::Float64, aoti_torch_dtype_float64},
};

const KnownType* find_type(ScalarType type) {
  const auto* found = std::ranges::find(kKnownTypes, type, &KnownType::type);
  return found == std::end(kKnownTypes) ? nullptr : found;
}

std::string device_name(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another kind of device";
}

}  // namespace

std::string shape_of(const Tensor& tensor) {
  std::string text;
  for (const int64_t size : tensor.sizes())
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string name_of(ScalarType type) {
  const KnownType* known = find_type(type);
  return known ? std::string("torch.") + known->name : torch::headeronly::toString(type);
}

std::optional<Dtype> dtype_of(ScalarType type) {
  const KnownType* known = find_type(type);
  return known ? std::optional(known->dtype) : std::nullopt;
}

void check_readable(const Tensor& tensor, const char* name) {
  int32_t layout = 0;
  if (aoti_torch_get_layout(tensor.get(), &layout) != AOTI_TORCH_SUCCESS ||
      layout != aoti_torch_layout_strided()) {
    reject(name, " has a sparse or opaque layout, expected torch.strided; call .to_dense() on it");
  }
  int64_t bytes = 0;
  if (aoti_torch_get_storage_size(tensor.get(), &bytes) != AOTI_TORCH_SUCCESS ||
      (bytes == 0 && tensor.numel() != 0)) {
    reject(name, " has shape ", shape_of(tensor),
           " but its storage was freed; gather or load a sharded or offloaded tensor first");
  }
}

Dtype float_dtype(const Tensor& tensor, const char* name) {
  check_readable(tensor, name);
  const auto dtype = dtype_of(tensor.scalar_type());
  if (!dtype || !is_float(*dtype)) {
    reject(
        name, " is ", name_of(tensor.scalar_type()),
        ", expected floats of 16 bits or more; call .float() on it, or give codes to int_linear");
  }
  return *dtype;
}

Dtype quantisable_dtype(const Tensor& values) {
  const Dtype dtype = float_dtype(values, "an operand");
  if (dtype == Dtype::Float64) {
    reject("an operand is torch.float64, but quantising is done in float32; call .float() on it");
  }
  return dtype;
}

void check_same_device(const Tensor& tensor, const char* name, const Tensor& input) {
  if (tensor.is_cuda() != input.is_cuda() || tensor.is_cpu() != input.is_cpu() ||
      tensor.get_device_index() != input.get_device_index()) {
    reject(name, " is on ", device_name(tensor), " but the input is on ", device_name(input),
           "; move both to one device with .to()");
  }
}

bool is_dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  std::vector<Axis> axes;
  axes.reserve(tensor.dim());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) axes.push_back(axis_of(tensor, dim));
  std::ranges::sort(axes, {}, &Axis::stride);
  int64_t expected = 1;
  for (const Axis& axis : axes) {
    if (axis.size != 1 && axis.stride != expected) return false;
    expected *= axis.size;
  }
  return true;
}

Axis axis_of(const Tensor& tensor, int64_t dim) { return {tensor.size(dim), tensor.stride(dim)}; }

std::optional<Axis> merged_axis(const Tensor& tensor, int64_t first, int64_t last) {
  Axis merged;
  for (int64_t dim = last - 1; dim >= first; --dim) {
    const Axis axis = axis_of(tensor, dim);
    if (merged.size == 1) {
      merged = axis;
    } else if (axis.size == 1 || axis.stride == merged.size * merged.stride) {
      merged.size *= axis.size;
    } else {
      return std::nullopt;
    }
  }
  return merged;
}

std::optional<Cut> cut_for_copying(const Tensor& tensor, int64_t dims) {
  const int64_t most = limits.scratch_bytes / 4 / static_cast<int64_t>(tensor.element_size());
  if (tensor.numel() <= most) return std::nullopt;
  Tensor whole = tensor;
  for (int64_t dim = 0; dim < dims; ++dim) {
    const int64_t size = tensor.size(dim), half = size / 2;
    if (half == 0) continue;
    return Cut{dim, torch::stable::narrow(whole, dim, 0, half),
               torch::stable::narrow(whole, dim, half, size - half)};
  }
  return std::nullopt;
}

Tensor allocate(const Tensor& like, ScalarType type, std::span<const int64_t> sizes,
                std::span<const int64_t> strides) {
  const KnownType& known = *find_type(type);
  std::vector<int64_t> dense(sizes.size());
  int64_t elements = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    dense[dim] = elements;
    if (__builtin_mul_overflow(elements, std::max<int64_t>(sizes[dim], 1), &elements)) {
      reject("the result would have more than 2^63 elements; use a smaller batch");
    }
  }
  const bool is_cuda = like.is_cuda();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(
          std::ssize(sizes), sizes.data(), strides.empty() ? dense.data() : strides.data(),
          known.shim_code(), is_cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
          is_cuda ? like.get_device_index() : 0, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("out of memory on " + device_name(like) + " while allocating " +
                             std::to_string(elements / ((1 << 20) / size_of(known.dtype))) +
                             " MiB; use a smaller batch");
  }
  return Tensor(handle);
}

Tensor as_contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  Tensor copy = allocate(tensor, tensor.scalar_type(), sizes_of(tensor));
  return torch::stable::copy_(copy, tensor);
}

}  // namespace approx
