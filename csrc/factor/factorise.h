// Writes a table as a short sum of int8 outer products, so that tensor cores can evaluate it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace approx {

constexpr int kCodes = 256;

// Beyond this many terms the panel kernel is faster on every device.
constexpr int kMaxTerms = 48;

// Products as [x][w]. A code is indexed by its byte, so row 255 of a signed table is -1.
using Products = std::array<std::array<int32_t, kCodes>, kCodes>;

// Whether each operand is signed. The search starts from the exact product of such operands.
struct OperandSigns {
  bool x, w;
};

struct Term {
  std::array<int8_t, kCodes> x, w;
};

// products[x][w] = x_offset[x] + w_offset[w] + sum over terms of term.x[x] * term.w[w].
// An offset depends on one operand alone, so it costs a row or column sum and no product.
struct Factors {
  std::vector<Term> terms;
  std::array<int32_t, kCodes> x_offset{}, w_offset{};
};

// Exact factors, checked against the whole table, or nothing when kMaxTerms do not suffice.
std::optional<Factors> factorise(const Products& products, OperandSigns signs);

// products[x][w] = factors(x, w) + step * bytes[x][w].
struct Residual {
  Factors factors;
  int32_t step = 1;
  std::array<std::array<uint8_t, kCodes>, kCodes> bytes{};
};

// The most terms that are worth running beside a panel of 8-bit entries.
constexpr int kMaxResidualTerms = 8;

// A few terms that leave a remainder of 8 bits, checked against the whole table, or nothing.
std::optional<Residual> split_residual(const Products& products, OperandSigns signs);

}  // namespace approx
