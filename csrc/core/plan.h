// Kernel choice: a function of plain data, so it is tested without a GPU.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "multiplier/multiplier.h"

namespace approx {

enum class Kernel : uint8_t { Auto, Reduce, Panel, Factored, Direct, Tiled };
constexpr const char* kKernelNames[] = {"auto", "reduce", "panel", "factored", "direct", "tiled"};

enum class Isa : uint8_t { Portable, Avx2, Avx512, Amx };
constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512", "amx"};

struct Device {
  bool is_cuda = false;
  int processors = 1;  // multiprocessors, or torch's threads
  Isa isa = Isa::Portable;
  int capability = 0;         // 90 for Hopper
  int shared_bytes = 0;       // the most that a block may have
  int64_t scratch_bytes = 0;  // what one product may allocate

  bool operator==(const Device&) const = default;
};

struct Shape {
  int64_t groups = 1, rows = 1, columns = 1, channels = 1, taps = 1;
  int code_bytes = 1;
  bool can_swap = true;    // row m reads pixel m alone
  bool is_scaled = false;  // the output is real, not raw sums
  // An operand's zero point is multiplied by the sums of the other operand's codes.
  bool x_has_zero_point = false, w_has_zero_point = false;
  bool has_int64_sums = false;  // a sum, with its zero-point terms, may pass 32 bits

  int64_t pixels = 0;              // of the padded images of one group
  bool rows_are_adjacent = false;  // in the output

  int64_t depth() const { return channels * taps; }
  bool operator==(const Shape&) const = default;
};

// One way to run a product.
struct Plan {
  Kernel kernel = Kernel::Reduce;
  Isa isa = Isa::Portable;
  int alignment = 1;             // channels are padded to a multiple of this
  int x_block = 0, w_block = 0;  // the Codes::block wanted; 0 for channels last
  bool swapped = false;          // the weights are the rows
  bool residual = false;         // a few terms and 8-bit entries stand in for the table
  bool shared_table = false;     // the table is copied to shared memory
  bool wgmma = false;
  int tile = 0;               // reduce: warps to an output; panel: rows; factored, tiled: columns
  int splits = 1;             // blocks that share K
  int rounds = 1;             // launches that share K, to bound the scratch memory
  int64_t scratch_bytes = 0;  // beside the codes
  double seconds = 0;         // a rough prediction

  std::string describe() const;
};

// Whether a layer's or a raw sum of `depth` products may pass 32 bits.
bool needs_int64_sums(const Spec& spec, int64_t depth, bool has_zero_points);

// Every way to run a product. Which kernels appear does not depend on the shape.
std::vector<Plan> cpu_plans(const Shape& shape, const Spec& spec, const Device& device);
std::vector<Plan> cuda_plans(const Shape& shape, const Spec& spec, const Device& device);
std::vector<Plan> function_plans(const Shape& shape, const Spec& spec, const Device& device);

// Those of them that use `kernel`, or all for Kernel::Auto, the fastest first. Throws if none does.
std::vector<Plan> rank_plans(const Shape& shape, const Spec& spec, const Device& device,
                             Kernel kernel);

}  // namespace approx
