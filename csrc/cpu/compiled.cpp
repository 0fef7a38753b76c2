#include "cpu/compiled.h"

#include <dlfcn.h>

#include "cpu/blocks.h"
#include "multiplier/compiled.h"
#include "multiplier/functor.h"

namespace approx::cpu {
namespace {

static_assert(kTiledLanes == 32, "loops.c has the same number of lanes");

struct Library {
  // sums[lane] += the products of held[k] and lanes[k][lane], for each k below `depth`.
  using Lanes = void (*)(const void* held, const void* lanes, int depth, void* sums);

  Pairs pairs;
  Lanes x_held, w_held;
};

CompiledFunctions<Library>& libraries() {
  static CompiledFunctions<Library> loaded;
  return loaded;
}

// The reduce and tiled kernels' inner loops for a C model. A call into its library for each product
// would cost more than the product, so these pass whole arrays of decoded operands.
//
// Base is IntegerOperands or FloatOperands.
template <class Base>
struct Compiled : Base {
  using Code = typename Base::Code;
  using Operand = typename Base::Operand;
  using Sum = typename Base::Sum;

  Library library;

  template <int kRole>
  void decode(const Block::Rows& rows, int row, int first, int count, Operand* out,
              int64_t stride = 1) const {
    const Code* codes = rows.row<Code>(row) + first;
    for (int k = 0; k < count; ++k) {
      out[k * stride] = kRole == kX ? Base::decode_x(codes[k]) : Base::decode_w(codes[k]);
    }
  }

  // Sums run in a fixed number of lanes, so that their order is the same on every machine.
  static void reduce(const void* erased, const Block& block) {
    constexpr int kChunk = 256, kLanes = 16;
    const auto& self = *static_cast<const Compiled*>(erased);
    alignas(64) Operand x[kChunk], w[kChunk];
    alignas(64) Sum products[kChunk];
    for (int first = 0; first < block.depth; first += kChunk) {
      const int count = lesser(kChunk, block.depth - first), padded = round_up(count, kLanes);
      for (int k = count; k < padded; ++k) products[k] = 0;
      for (int r = 0; r < block.rows.count; ++r) {
        self.template decode<kX>(block.rows, r, first, count, x);
        for (int c = 0; c < block.columns.count; ++c) {
          self.template decode<kW>(block.columns, c, first, count, w);
          self.library.pairs(x, w, count, products);
          Sum lanes[kLanes] = {}, total = 0;
          for (int k = 0; k < padded; k += kLanes) {
            for (int i = 0; i < kLanes; ++i) lanes[i] += products[k + i];
          }
          for (const Sum lane : lanes) total += lane;
          static_cast<Sum*>(block.sums)[r * block.stride + c] += total;
        }
      }
    }
  }

  // With kSwapped, the rows are the weights.
  template <bool kSwapped>
  static void tiled(const void* erased, const Block& block) {
    const auto& self = *static_cast<const Compiled*>(erased);
    const auto add = kSwapped ? self.library.w_held : self.library.x_held;
    alignas(64) Operand rows[kTiledRows][kTiledDepth], columns[kTiledDepth * kTiledLanes];
    for (int r = 0; r < block.rows.count; ++r) {
      self.template decode<kSwapped ? kW : kX>(block.rows, r, 0, block.depth, rows[r]);
    }
    for (int first = 0; first < block.columns.count; first += kTiledLanes) {
      for (int lane = 0; lane < kTiledLanes; ++lane) {
        const int column = lesser(first + lane, block.columns.count - 1);
        self.template decode<kSwapped ? kX : kW>(block.columns, column, 0, block.depth,
                                                 columns + lane, kTiledLanes);
      }
      for (int r = 0; r < block.rows.count; ++r) {
        add(rows[r], columns, block.depth,
            static_cast<Sum*>(block.sums) + r * block.stride + first);
      }
    }
  }
};

template <class Visitor>
void visit_compiled(const Spec& spec, const Visitor& visitor) {
  const Library library = libraries().find(spec.compiled_number, 0);
  if (spec.is_float()) return visitor(Compiled<FloatOperands>{{}, library});
  visitor(Compiled<IntegerOperands>{IntegerOperands(spec.x, spec.w), library});
}

}  // namespace

void load_compiled(const Spec& spec, const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto find = [&](const char* name) {
    void* symbol = handle != nullptr ? dlsym(handle, name) : nullptr;
    if (symbol == nullptr) {
      throw std::runtime_error("cannot load the build of a C model, " + library +
                               "; delete it, or set APPROX_LINEAR_CACHE to a folder that "
                               "allows programs to run");
    }
    return symbol;
  };
  reinterpret_cast<void (*)()>(find("al_warm_up"))();
  libraries().add(spec.compiled_number, 0,
                  {reinterpret_cast<Pairs>(find("al_pairs")),
                   reinterpret_cast<Library::Lanes>(find("al_x_held")),
                   reinterpret_cast<Library::Lanes>(find("al_w_held"))});
}

void call_compiled(const Spec& spec, const void* x, const void* w, int64_t count, void* products) {
  compiled_pairs(spec.compiled_number)(x, w, count, products);
}

Pairs compiled_pairs(int64_t number) { return libraries().find(number, 0).pairs; }

void reduce_compiled(const Gemm& gemm) {
  visit_compiled(gemm.multiplier.spec, [&]<class Model>(const Model& model) {
    for_each_block<typename Model::Sum>(gemm, kReduceBlocking, Model::reduce, &model);
  });
}

void tiled_compiled(const Gemm& gemm, const TiledSettings& settings) {
  visit_compiled(gemm.multiplier.spec, [&]<class Model>(const Model& model) {
    const BlockLoop loops[] = {Model::template tiled<false>, Model::template tiled<true>};
    for_each_block<typename Model::Sum>(gemm, kTiledBlocking, loops[settings.swapped], &model);
  });
}

}  // namespace approx::cpu
