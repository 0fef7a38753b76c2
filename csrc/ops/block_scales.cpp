#include "ops/block_scales.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ops/backend.h"
#include "ops/operands.h"

namespace approx::ops {
namespace {

using cuda::BlockGemm;
using Kind = Element::Kind;

Element element_of(const std::string& name) {
  if (name == "e4m3") return narrow_float(4, 3, 448);
  if (name == "e5m2") return narrow_float(5, 2, 57344);
  if (name == "e3m2") return narrow_float(3, 2, 28);
  if (name == "e2m3") return narrow_float(2, 3, 7.5);
  if (name == "e2m1") return narrow_float(2, 1, 6);
  if (name == "float16") return {.kind = Kind::kFloat16, .codes = {16, true}, .mantissa = 10};
  if (name == "bfloat16") return {.kind = Kind::kBFloat16, .codes = {16, true}, .mantissa = 7};
  return {.codes = format_of(name)};
}

ScaleRule rule_of(const std::string& name) {
  constexpr std::array kNames{"given", "range", "mx", "nv"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) reject("there is no rule '", name, "' for a block's scale");
  return static_cast<ScaleRule>(found - kNames.begin());
}

// The data of a contiguous tensor of this type and size.
template <class T>
const T* data_of(const Tensor& tensor, const char* name, int64_t count, const Tensor& input) {
  constexpr ScalarType kType = std::is_same_v<T, float> ? ScalarType::Float : ScalarType::Int;
  check_same_device(tensor, name, input);
  check_readable(tensor, name);
  if (tensor.scalar_type() != kType || tensor.numel() != count || !tensor.is_contiguous()) {
    reject(name, " is ", name_of(tensor.scalar_type()), " of shape ", shape_of(tensor),
           ", expected ", count, " contiguous values of ", name_of(kType));
  }
  return static_cast<const T*>(tensor.const_data_ptr());
}

// One for all, one a row, or one a block.
Scales scales_of(const Tensor& scale, const OptionalTensor& zero_point, int64_t rows,
                 int64_t blocks, const Tensor& input) {
  const int64_t count = scale.numel() == 1 || scale.numel() == rows ? scale.numel() : rows * blocks;
  return {data_of<float>(scale, "the scale", count, input),
          zero_point ? data_of<int32_t>(*zero_point, "the zero point", count, input) : nullptr,
          count / rows, count > rows ? 1 : 0};
}

// Negative if there are none that the tensor cores can take.
int terms_of(const Spec& spec, const Element& w) {
  if (spec.family == Family::Table) return spec.table.factors.terms;
  if (spec.family == Family::ExactFloat || spec.family == Family::MantissaProduct) return 1;
  if (spec.family != Family::MantissaSum && spec.family != Family::MantissaTable) return -1;
  return w.kind == Kind::kInteger ? -1 : 1 << std::min(w.mantissa, spec.floats.mantissa_bits);
}

cuda::BlockOperand operand_of(const Tensor& codes, const Tensor& scale,
                              const OptionalTensor& zero_point, const Element& element,
                              int64_t own_block, int64_t block, const Tensor& input) {
  check_same_device(codes, "the weight", input);
  check_readable(codes, "an operand");
  const int64_t depth = codes.size(2), lines = codes.size(1);
  if (!codes.is_contiguous() || std::cmp_not_equal(codes.element_size(), element.bytes()) ||
      reinterpret_cast<uintptr_t>(codes.const_data_ptr()) % 16 != 0 ||
      (own_block < depth && own_block % block != 0)) {
    reject("expected aligned and contiguous codes, in blocks of a multiple of ", block);
  }
  return {.codes = static_cast<const char*>(codes.const_data_ptr()),
          .element = element,
          .scales = scales_of(scale, zero_point, codes.size(0) * lines, ceil_div(depth, own_block),
                              input),
          .blocks_per_scale = static_cast<int>(ceil_div(std::min(own_block, depth), block)),
          .lines = static_cast<int>(lines),
          .group_lines = lines};
}

// Runs a GEMM in parts, of which either operand takes up to half of the scratch memory.
void run_in_parts(const BlockGemm& whole, const Multiplier& multiplier, const Backend& backend,
                  const Tensor& like) {
  const int64_t room = backend.device().scratch_bytes / 2 / whole.line_bytes();
  int64_t lines[2];
  for (const int side : {kX, kW}) {
    const int64_t unit = int64_t{whole.tile_lines(side)} * whole.tiles_at_once(side);
    const int64_t units = ceil_div(whole.operands[side].lines, unit);
    lines[side] = ceil_div(units, ceil_div(units, std::max<int64_t>(room / unit, 1))) * unit;
  }
  const int64_t groups =
      std::clamp<int64_t>(room / std::max(lines[kX], lines[kW]), 1, whole.groups);
  const int64_t bytes = groups * (lines[kX] + lines[kW]) * whole.line_bytes();
  const Tensor scratch = allocate(like, ScalarType::Byte, {&bytes, 1});

  BlockGemm part = whole;
  // Returns the part's first line among those of all groups.
  const auto expand = [&](int side, int64_t group, int64_t first) {
    const cuda::BlockOperand& all = whole.operands[side];
    cuda::BlockOperand& own = part.operands[side];
    const int64_t line = group * all.group_lines + first, count = groups * lines[side];
    own.codes = all.codes + line * whole.depth * all.element.bytes();
    own.scales = all.scales.from(line, 0);
    own.lines = static_cast<int>(std::min(lines[side], all.lines - first));
    own.expanded = static_cast<char*>(scratch.mutable_data_ptr()) +
                   (side == kX ? 0 : groups * lines[kX] * whole.line_bytes());
    own.params = own.expanded + count * whole.steps() * cuda::kBlockStepBytes;
    own.boosts =
        reinterpret_cast<float*>(own.params + count * whole.blocks() * whole.param_bytes());
    backend.expand_blocks(part, side, multiplier);
    return line;
  };
  const int64_t rows = whole.operands[kX].lines, columns = whole.operands[kW].lines;
  for (int64_t group = 0; group < whole.groups; group += groups) {
    part.groups = static_cast<int>(std::min(groups, whole.groups - group));
    for (int64_t column = 0; column < columns; column += lines[kW]) {
      const int64_t w_line = expand(kW, group, column);
      part.bias = whole.bias ? whole.bias + w_line : nullptr;
      for (int64_t row = 0; row < rows; row += lines[kX]) {
        const int64_t first = expand(kX, group, row) * columns + column;
        part.out = static_cast<char*>(whole.out) + first * size_of(whole.dtype);
        backend.multiply_blocks(part, multiplier);
      }
    }
  }
}

}  // namespace

std::vector<Tensor> quantize_blocks(const Tensor& values, const Tensor& scale,
                                    const OptionalTensor& zero_point, const std::string& element,
                                    int64_t block, const std::string& rule, bool is_asymmetric) {
  const Element format = element_of(element);
  if (values.dim() != 2 || block < 1 || block > kLargestCount || format.kind > Kind::kNarrowFloat) {
    reject("got shape ", shape_of(values), " in blocks of ", block, " of ", element,
           ", expected rows, and a format that has scales");
  }
  const Dtype dtype = quantisable_dtype(values);
  const Backend backend(values);
  const int64_t rows = values.size(0), depth = values.size(1);
  const int64_t sizes[] = {rows, ceil_div(depth, block)};
  const bool is_signed = format.kind == Kind::kInteger && format.codes.is_signed;
  const ScalarType bytes = is_signed ? ScalarType::Char : ScalarType::Byte;
  std::vector<Tensor> out{
      allocate(values, format.bytes() == 2 ? ScalarType::Short : bytes, sizes_of(values)),
      allocate(values, ScalarType::Float, sizes)};
  if (is_asymmetric) out.push_back(allocate(values, ScalarType::Int, sizes));
  if (values.numel() == 0) return out;

  const Tensor source = as_contiguous(values);
  const ScaleRule how = rule_of(rule);
  const bool is_given = how == ScaleRule::kGiven || how == ScaleRule::kNv;
  const BlockQuantiseProblem problem{
      .values = source.const_data_ptr(),
      .dtype = dtype,
      .rows = rows,
      .depth = depth,
      .block = block,
      .blocks = sizes[1],
      .element = format,
      .rule = how,
      .is_asymmetric = is_asymmetric,
      .given = is_given ? scales_of(scale, zero_point, rows, sizes[1], values) : Scales{},
      .codes = out[0].mutable_data_ptr(),
      .scales = static_cast<float*>(out[1].mutable_data_ptr()),
      .zero_points = is_asymmetric ? static_cast<int32_t*>(out[2].mutable_data_ptr()) : nullptr};
  backend.quantise_blocks(problem);
  return out;
}

void add_blocks(const Tensor& total, const Tensor& sums, const Tensor& x_scale,
                const Tensor& w_scale) {
  if (sums.dim() != 4) reject("the sums have shape ", shape_of(sums), ", expected 4 dimensions");
  const Backend backend(total);
  if (sums.numel() == 0) return;
  const int64_t blocks = sums.size(0), groups = sums.size(1);
  const int64_t rows = sums.size(2), columns = sums.size(3);
  const bool is_integer = sums.scalar_type() == ScalarType::Int;
  data_of<float>(total, "the total", groups * rows * columns, total);
  const BlockAddProblem problem{
      .sums = is_integer
                  ? static_cast<const void*>(data_of<int32_t>(sums, "a sum", sums.numel(), total))
                  : data_of<float>(sums, "a sum", sums.numel(), total),
      .is_integer = is_integer,
      .x_scales = data_of<float>(x_scale, "a scale", blocks * groups * rows, total),
      .w_scales = data_of<float>(w_scale, "a scale", blocks * groups * columns, total),
      .total = static_cast<float*>(total.mutable_data_ptr()),
      .blocks = blocks,
      .groups = groups,
      .rows = rows,
      .columns = columns};
  backend.add_blocks(problem);
}

std::vector<std::string> block_linear_kernels(const Spec& spec, const std::string& x_element,
                                              const std::string& w_element, int64_t block,
                                              int cuda_index) {
  constexpr int kSharedBytes = 226 << 10;
  const Device device = describe_device(cuda_index);
  if (device.capability != 90 || device.shared_bytes < kSharedBytes || block % 16 != 0 ||
      x_element == "float32" || w_element == "float32" ||
      (!spec.is_float() && needs_int64_sums(spec, block, true))) {
    return {};
  }
  const Element x = element_of(x_element), w = element_of(w_element);
  const bool is_table = spec.family == Family::Table;
  if (is_table && (x.kind != Kind::kInteger || w.kind != Kind::kInteger)) return {};
  if (w.bytes() > 1 || (x.kind == Kind::kInteger && x.bytes() > 1)) return {};
  std::vector<std::string> kernels;
  if (terms_of(spec, w) >= 0) kernels.emplace_back("factored");
  // A panel sums its entries before it adds the table's least product.
  if (is_table && spec.table.planes == 1 && block <= UINT16_MAX) kernels.emplace_back("panel");
  return kernels;
}

Tensor block_linear(const Tensor& x, const Tensor& x_scale, const OptionalTensor& x_zero_point,
                    const std::string& x_element, int64_t x_block, const Tensor& w,
                    const Tensor& w_scale, const OptionalTensor& w_zero_point,
                    const std::string& w_element, int64_t w_block, const OptionalTensor& bias,
                    const Tensor& data, const std::string& spec, const std::string& kernel,
                    ScalarType dtype) {
  constexpr int64_t kMostDepth = 1 << 22;
  const Backend backend(x);
  const Multiplier multiplier = multiplier_of(data, spec, x);
  if (x.dim() != 3 || w.dim() != 3 || x.size(0) != w.size(0) || x.size(2) != w.size(2) ||
      x.numel() == 0 || w.numel() == 0 || x.size(2) % 16 != 0 || x.size(2) > kMostDepth ||
      std::max({x.size(0), x.size(1), w.size(1)}) > kLargestCount) {
    reject("the codes have shapes ", shape_of(x), " and ", shape_of(w),
           ", expected [G, M, K] and [G, N, K] with K a multiple of 16");
  }
  const int64_t block = std::min({x_block, w_block, x.size(2)});
  if (block < 1 || !x.is_cuda() ||
      std::ranges::count(
          block_linear_kernels(multiplier.spec, x_element, w_element, block, x.get_device_index()),
          kernel) == 0) {
    reject("this device has no kernel '", kernel, "' for this multiplier on ", x_element, " and ",
           w_element, " in blocks of ", block);
  }
  const int64_t sizes[] = {x.size(0), x.size(1), w.size(1)};
  Tensor out = allocate(x, dtype, sizes);
  const Element first = element_of(x_element), second = element_of(w_element);
  const FactorSpec& factors = multiplier.spec.table.factors;
  const bool is_float = multiplier.spec.is_float(), is_panel = kernel == "panel";
  const BlockGemm gemm{
      .operands = {operand_of(x, x_scale, x_zero_point, first, x_block, block, x),
                   operand_of(w, w_scale, w_zero_point, second, w_block, block, x)},
      .groups = static_cast<int>(x.size(0)),
      .depth = static_cast<int>(x.size(2)),
      .block = static_cast<int>(block),
      .terms = terms_of(multiplier.spec, second),
      .is_float = is_float,
      .is_affine = !is_float && (is_panel || x_zero_point || w_zero_point || factors.has_x_offset ||
                                 factors.has_w_offset),
      .is_panel = is_panel,
      .bias = bias ? data_of<float>(*bias, "the bias", sizes[0] * sizes[2], x) : nullptr,
      .out = out.mutable_data_ptr(),
      .dtype = quantisable_dtype(out)};
  run_in_parts(gemm, multiplier, backend, x);
  return out;
}

}  // namespace approx::ops
