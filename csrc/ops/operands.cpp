#include "ops/operands.h"

#include <charconv>

namespace approx::ops {

Multiplier multiplier_of(const Tensor& data, const std::string& text, const Tensor& input) {
  const Spec& spec = Spec::from_text(text);
  check_same_device(data, "the multiplier's data", input);
  const void* bytes = data.const_data_ptr();
  if (data.scalar_type() != ScalarType::Byte || !data.is_contiguous() ||
      data.numel() != spec.data_bytes() || reinterpret_cast<uintptr_t>(bytes) % 16 != 0) {
    reject("the multiplier's data has shape ", shape_of(data), ", expected ", spec.data_bytes(),
           " aligned bytes; export or compile the model again");
  }
  return {spec, bytes};
}

namespace {

Source source_of(const OperandArguments& operand, const Spec& spec, CodeFormat circuit,
                 bool is_scaled) {
  const Tensor& tensor = operand.values;
  const char* name = operand.name;
  check_readable(tensor, name);
  if (operand.scale.has_value() != (is_scaled && !spec.is_float())) {
    reject(name, operand.scale ? " takes no scale" : " needs a scale", " in this product");
  }
  const CodeFormat format = operand.format.empty() ? circuit : format_of(operand.format);
  if (format.lowest() < circuit.lowest() || format.highest() > circuit.highest()) {
    reject(name, " is in ", operand.format, ", whose codes do not fit the multiplier's");
  }
  Source source;
  source.data = tensor.const_data_ptr();
  source.format = format;
  source.rounding = spec.float_format();
  const ScalarType bytes = format.is_signed ? ScalarType::Char : ScalarType::Byte;
  const ScalarType codes = spec.is_function() ? ScalarType::Short : bytes;
  if (!spec.is_float() && tensor.scalar_type() == codes) {
    source.dtype = spec.is_function() ? Dtype::Int16 : Dtype::Int8;
  } else if (is_scaled) {
    source.dtype = float_dtype(tensor, name);
  } else {
    reject(name, " is ", name_of(tensor.scalar_type()), ", but the codes of ",
           format.is_signed ? "a signed" : "an unsigned", " operand are ", name_of(codes),
           "; convert them with .to(", name_of(codes), "), or give real values to linear");
  }
  if (!spec.is_float() && source.dtype == Dtype::Float64) {
    reject(name, " is torch.float64, but quantising is done in float32; call .float() on it");
  }
  return source;
}

}  // namespace

Scales OperandArguments::scales(int64_t groups, int64_t images) const {
  if (!scale) return {};
  const int64_t count = scale->numel();
  const auto data_of = [&](const Tensor& tensor, const char* what, ScalarType type) {
    check_same_device(tensor, what, values);
    check_readable(tensor, what);
    if (tensor.scalar_type() != type || !tensor.is_contiguous() || tensor.numel() != count ||
        (count != 1 && count != groups * images)) {
      reject(what, " of ", name, " is ", name_of(tensor.scalar_type()), " of shape ",
             shape_of(tensor), ", expected contiguous ", name_of(type),
             "; give one for the whole operand, or one for each of its ", groups * images, " rows");
    }
    return tensor.const_data_ptr();
  };
  return {.data = static_cast<const float*>(data_of(*scale, "the scale", ScalarType::Float)),
          .zero_points = static_cast<const int32_t*>(
              zero_point ? data_of(*zero_point, "the zero point", ScalarType::Int) : nullptr),
          .group_stride = count == 1 || groups == 1 ? 0 : images,
          .image_stride = count == 1 ? 0 : 1};
}

CodeFormat format_of(const std::string& name) {
  CodeFormat format{.bits = 0, .is_signed = name.starts_with("int")};
  const char* end = name.data() + name.size();
  const bool is_named = format.is_signed || name.starts_with("uint");
  if (!is_named ||
      std::from_chars(name.data() + (format.is_signed ? 3 : 4), end, format.bits).ptr != end ||
      format.bits < 2 || format.bits > 16) {
    reject("the format is '", name, "', expected int2 to int16, or uint2 to uint16");
  }
  return format;
}

Kernel kernel_of(int64_t kernel) {
  if (kernel < 0 || kernel >= std::ssize(kKernelNames)) {
    reject("kernel is ", kernel, ", expected an index below ", std::size(kKernelNames));
  }
  return static_cast<Kernel>(kernel);
}

Contraction start_contraction(const OperandArguments& input, const OperandArguments& weight,
                              const Tensor& data, const std::string& spec, ScalarType dtype) {
  const Tensor &x = input.values, &w = weight.values;
  check_same_device(w, "the weight", x);
  Contraction product{};
  product.multiplier = multiplier_of(data, spec, x);
  const Spec& facts = product.multiplier.spec;

  const auto out = dtype_of(dtype);
  if (!out || size_of(*out) < (is_float(*out) ? 2 : 4)) {
    reject("the output dtype is ", name_of(dtype),
           ", expected torch.int32 or torch.int64 for raw sums, or a floating-point type");
  }
  product.out.dtype = *out;
  const bool is_scaled = is_float(*out);
  if (facts.is_float() && (!is_scaled || x.scalar_type() != dtype || w.scalar_type() != dtype)) {
    reject("a float multiplier needs one floating-point dtype, but the input is ",
           name_of(x.scalar_type()), ", the weight ", name_of(w.scalar_type()), " and the output ",
           name_of(dtype), "; convert them with .to()");
  }
  product.x = source_of(input, facts, facts.x, is_scaled);
  product.w = source_of(weight, facts, facts.w, is_scaled);
  return product;
}

void set_accumulator(Contraction& contraction, const std::string& accumulator,
                     const OptionalTensor& adder, int64_t kernel, const Tensor& input) {
  if (accumulator.empty()) return;
  contraction.accumulator = {
      accumulator_for(accumulator_from_text(accumulator), contraction.multiplier.spec)};
  contraction.is_always_ordered = kernel_of(kernel) == Kernel::Ordered;
  if (contraction.accumulator.kind != AdderKind::Table) return;
  if (!adder || adder->scalar_type() != ScalarType::Short || !adder->is_contiguous() ||
      adder->numel() != kAdderEntries ||
      reinterpret_cast<uintptr_t>(adder->const_data_ptr()) % 16 != 0) {
    reject("the adder needs a table of ", kAdderEntries,
           " aligned torch.int16; export or compile the model again");
  }
  check_same_device(*adder, "the adder's table", input);
  contraction.accumulator.errors = static_cast<const int16_t*>(adder->const_data_ptr());
}

Bias bias_of(OptionalTensor& bias, int64_t count, const Tensor& input) {
  if (!bias) return {};
  check_same_device(*bias, "the bias", input);
  if (bias->dim() != 1 || bias->size(0) != count) {
    reject("the bias has shape ", shape_of(*bias), ", expected [", count,
           "]: give one value for each output feature");
  }
  const Dtype dtype = float_dtype(*bias, "the bias");
  bias = as_contiguous(*bias);
  return {bias->const_data_ptr(), dtype};
}

}  // namespace approx::ops
