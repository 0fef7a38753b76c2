#include "ops/run.h"

#include <algorithm>
#include <utility>

#include "cuda/scratch.h"

namespace approx {
namespace {

constexpr int64_t kScratchAlignment = 256;

thread_local Choice latest_choice;

// One operand in the layout that a plan asks for.
class Operand {
 public:
  Operand(const Source& source, int64_t height, int64_t width, int code_bytes, int alignment,
          int block)
      : source_(source),
        height_(height),
        width_(width),
        channels_(round_up(source.channel.size, alignment)),
        block_(block != 0 ? block : channels_),
        code_bytes_(code_bytes),
        in_place_(is_laid_out(alignment)) {}

  int padded_channels() const { return static_cast<int>(channels_); }
  int64_t code_bytes() const { return source_.group.size * pixels() * channels_ * code_bytes_; }
  int64_t scratch_bytes() const {
    return in_place_ ? 0 : kFlagBytes + round_up(code_bytes(), kScratchAlignment);
  }

  Codes encode(const Backend& backend, uint8_t* scratch) const {
    const int count = static_cast<int>(pixels()), block = static_cast<int>(block_);
    if (in_place_) return {source_.data, source_.group.stride, count, block};
    uint8_t* codes = scratch + kFlagBytes;
    backend.encode({source_, static_cast<int>(height_), static_cast<int>(width_), padded_channels(),
                    block, code_bytes_, codes, quantises() ? scratch : nullptr});
    return {codes, pixels() * channels_, count, block};
  }

  bool quantises() const { return source_.needs_quantising(); }

  PoisonProblem::Operand for_poison(const Window& window, const uint8_t* scratch) const {
    return {source_, quantises() ? scratch : nullptr, window, height_ * width_, width_};
  }

 private:
  int64_t pixels() const { return source_.image.size * height_ * width_; }

  bool is_laid_out(int alignment) const {
    const Source& s = source_;
    const auto matches = [](Axis axis, int64_t size, int64_t stride) {
      return axis.size == size && (size == 1 || axis.stride == stride);
    };
    return !quantises() && !s.rounding.exists() && block_ == channels_ && s.top == 0 &&
           s.left == 0 && matches(s.channel, channels_, 1) && matches(s.x, width_, channels_) &&
           matches(s.y, height_, width_ * channels_) &&
           matches(s.image, s.image.size, height_ * width_ * channels_) &&
           (s.group.size == 1 || s.group.stride % alignment == 0) &&
           reinterpret_cast<uintptr_t>(s.data) % (size_t{1} * alignment * code_bytes_) == 0;
  }

  Source source_;
  int64_t height_, width_, channels_, block_;
  int code_bytes_;
  bool in_place_;
};

// Of a depthwise convolution, whose scales do not differ by group.
Source with_merged_groups(Source source) {
  source.channel = std::exchange(source.group, Axis{});
  return source;
}

// An epilogue of the same size whose outputs all fall on one float.
Epilogue into_one(float* out, const Epilogue& like) {
  Epilogue epilogue{.out = out, .dtype = Dtype::Float32, .rows = {}, .columns = {}};
  epilogue.rows.count = like.rows.count;
  epilogue.columns.count = like.columns.count;
  return epilogue;
}

// Only whole vectors of four output channels can take a tail inside a kernel.
Shape fused_shape(const Contraction& product, int expanded_tile) {
  Shape shape = product.shape();
  shape.has_tail = shape.groups * shape.columns % 4 == 0;
  shape.expanded_tile = expanded_tile;
  return shape;
}

// A product with its plan.
class Slice {
 public:
  Slice(const Contraction& p, Kernel kernel, const Backend& backend)
      : Slice(p, p.shape(), kernel, backend) {}

  Slice(const Contraction& p, const Shape& shape, Kernel kernel, const Backend& backend)
      : product_(p),
        shape_(shape),
        choice_(choose(shape_, p.multiplier.spec, backend.device(), kernel)),
        x_(plan().merges_groups ? with_merged_groups(p.x) : p.x, p.padded_height(),
           p.padded_width(), p.code_bytes(), plan().merges_groups ? 4 : plan().alignment,
           plan().x_block),
        w_(p.w, p.w.y.size, p.w.x.size, p.code_bytes(), plan().alignment, plan().w_block) {}

  // Two halves if this is too large to run at once.
  std::optional<Contraction::Halves> halves(Kernel kernel, const Backend& backend) const {
    const int64_t budget = backend.device().scratch_bytes;
    if (scratch_bytes() <= budget && largest_count() <= kLargestCount) return std::nullopt;
    if (shape_.groups > 1) return product_.split_groups();

    // Below a tile of lines, only the codes themselves still shrink.
    const auto can_shrink = [&](int64_t lines, const Operand& operand) {
      return lines > 128 || (lines > 1 && operand.code_bytes() > budget / 4);
    };
    const bool rows = can_shrink(shape_.rows, x_), columns = can_shrink(shape_.columns, w_);
    if (rows && columns) {
      const auto by_rows = product_.split_rows(), by_columns = product_.split_columns();
      const auto need = [&](const Contraction& half) {
        const Slice slice(half, kernel, backend);
        return largest_count() > kLargestCount ? slice.x_.code_bytes() + slice.w_.code_bytes()
                                               : slice.scratch_bytes();
      };
      return need(by_rows[0]) <= need(by_columns[0]) ? by_rows : by_columns;
    }
    if (rows) return product_.split_rows();
    if (columns) return product_.split_columns();
    if (largest_count() > kLargestCount) {
      reject("one output reads ", largest_count(), " bytes of codes, and the limit is ",
             kLargestCount, "; split the inner dimension and add the results");
    }
    return std::nullopt;
  }

  const Plan& plan() const { return choice_.plan; }

  void run(const Backend& backend, const Tensor& input, const Fusion& fusion = {}) const {
    latest_choice = choice_;
    const int64_t bytes = scratch_bytes();
    OptionalTensor memory;
    if (bytes != 0) memory = allocate(input, ScalarType::Byte, {&bytes, 1});
    auto* x_scratch = static_cast<uint8_t*>(memory ? memory->mutable_data_ptr() : nullptr);
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): without memory, every size is zero.
    uint8_t* w_scratch = x_scratch + x_.scratch_bytes();

    const Problem problem =
        problem_of(x_.encode(backend, x_scratch), w_.encode(backend, w_scratch));
    backend.multiply(problem, shape_, product_.multiplier, plan(), w_scratch + w_.scratch_bytes(),
                     fusion);
    if (x_.quantises() || w_.quantises()) {
      backend.poison(
          {x_.for_poison(problem.window, x_scratch),
           w_.for_poison(Window::consecutive(problem.window.taps), w_scratch),
           fusion.tail ? into_one(fusion.tail->non_finite, problem.epilogue) : problem.epilogue});
    }
  }

  void expand_weights(const Backend& backend, const Tensor& input, void* out) const {
    const int64_t bytes = w_.scratch_bytes();
    const Tensor memory = allocate(input, ScalarType::Byte, {&bytes, 1});
    const Codes codes = w_.encode(backend, static_cast<uint8_t*>(memory.mutable_data_ptr()));
    backend.expand_weights(problem_of({}, codes), shape_, product_.multiplier, out);
  }

 private:
  Problem problem_of(const Codes& x, const Codes& w) const {
    return {.groups = static_cast<int>(shape_.groups),
            .rows = static_cast<int>(shape_.rows),
            .columns = static_cast<int>(shape_.columns),
            .channels = static_cast<int>(shape_.channels),
            .padded_channels = x_.padded_channels(),
            .window = product_.window(),
            .x = x,
            .w = w,
            .epilogue = product_.epilogue(),
            .accumulator = product_.summation().ordered};
  }

  int64_t scratch_bytes() const {
    return x_.scratch_bytes() + w_.scratch_bytes() + plan().scratch_bytes;
  }

  int64_t largest_count() const {
    const int64_t outputs = shape_.groups * shape_.rows * shape_.columns;
    return std::max({x_.code_bytes(), w_.code_bytes(), outputs});
  }

  const Contraction& product_;
  Shape shape_;
  Choice choice_;
  Operand x_, w_;
};

// NOLINTNEXTLINE(misc-no-recursion): each level halves the product.
void run_slices(const Contraction& product, Kernel kernel, const Backend& backend,
                const Tensor& input) {
  const Slice slice(product, kernel, backend);
  if (const auto halves = slice.halves(kernel, backend)) {
    for (const Contraction& half : *halves) run_slices(half, kernel, backend, input);
  } else {
    slice.run(backend, input);
  }
}

}  // namespace

void check_sizes(const Contraction& contraction) {
  const Contraction& p = contraction;
  // In doubles, which cannot overflow. The limit leaves room for alignment and for 4-byte codes.
  constexpr double kMostElements = 0x1p52;
  const auto count = [](std::initializer_list<int64_t> sizes) {
    double total = 1;
    for (const int64_t size : sizes) total *= static_cast<double>(std::max<int64_t>(size, 1));
    return total;
  };
  const double window = count({p.x.channel.size, (p.w.y.size - 1) * p.height.dilation + 1,
                               (p.w.x.size - 1) * p.width.dilation + 1, p.code_bytes()});
  if (window > kLargestCount) {
    reject("one output reads ", window, " bytes of codes, and the limit is ", kLargestCount,
           "; use a smaller dilation, or split the inner dimension and add the results");
  }
  const int64_t groups = p.x.group.size, images = p.x.image.size;
  const double largest =
      std::max({count({groups, images, p.x.channel.size, p.padded_height(), p.padded_width()}),
                count({groups, p.w.image.size, p.w.channel.size, p.w.y.size, p.w.x.size}),
                count({groups, images, p.w.image.size, p.height.outputs, p.width.outputs})});
  if (largest > kMostElements) {
    reject("a padded operand or the result has ", largest,
           " elements, and the limit is 2^52; use less padding or a smaller batch");
  }
}

void run(const Contraction& product, Kernel kernel, const Tensor& input) {
  check_sizes(product);
  run_slices(product, kernel, Backend(input), input);
}

void run_fused(Contraction product, const Tail& tail, ExpandedWeights weights, Kernel kernel,
               const Tensor& input) {
  const Backend backend(input);
  product.out.dtype = Dtype::Float32;
  const Slice slice(product, fused_shape(product, weights.tile), kernel, backend);
  const bool is_whole = !slice.halves(kernel, backend);
  if (is_whole && slice.plan().applies_tail)
    return slice.run(backend, input, {&tail, weights.terms});

  const int64_t count = product.x.image.size * product.out.image_stride;
  const Tensor outputs = allocate(input, ScalarType::Float, {&count, 1});
  product.out.data = outputs.mutable_data_ptr();
  if (is_whole) {
    slice.run(backend, input, {nullptr, weights.terms});
  } else {
    run_slices(product, kernel, backend, input);
  }
  backend.apply_tail({tail, static_cast<const float*>(product.out.data), count});
}

Tensor expand_weights(const Contraction& product, Kernel kernel, const Tensor& input) {
  const Backend backend(input);
  std::optional<Slice> best;
  int64_t sizes[] = {0, 0};
  for (const int tile : {64, 128}) {
    if (product.x.image.size == 0) break;
    const Shape shape = fused_shape(product, tile);
    const Slice slice(product, shape, kernel, backend);
    const auto* on_gpu = std::get_if<cuda::Settings>(&slice.plan().settings);
    const auto* settings = on_gpu ? std::get_if<cuda::FactoredSettings>(on_gpu) : nullptr;
    if (!settings || !cuda::comes_expanded(shape, *settings) || slice.halves(kernel, backend))
      continue;
    if (best && best->plan().seconds <= slice.plan().seconds) continue;
    best.emplace(slice);
    sizes[0] = tile;
    sizes[1] = cuda::expanded_weight_bytes(shape, product.multiplier.spec) / tile;
  }
  Tensor out = allocate(input, ScalarType::Byte, sizes);
  if (best) best->expand_weights(backend, input, out.mutable_data_ptr());
  return out;
}

Choice last_choice() { return latest_choice; }

}  // namespace approx
