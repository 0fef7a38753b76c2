// A multiplier as kernels see it: a few numbers on the host, and its tables on the device.
#pragma once

#include <cstdint>

#include "factor/factorise.h"
#include "multiplier/spec.h"

namespace approx {

// Arrays of two hold one entry for each operand.
constexpr int kX = 0, kW = 1;

struct alignas(16) FactorData {
  int8_t terms[2][kMaxTerms / 4][kCodes][4];  // four terms of a code make a word; spare ones are 0
  int32_t offsets[2][kCodes];
};

// A table of up to 8 x 8 bits in every form that a kernel reads. Form [kX] is indexed [x][w] and
// form [kW] is indexed [w][x]. A narrower table repeats, so any byte is a valid index.
struct alignas(16) TableData {
  int32_t products[2][kCodes][kCodes];  // first, where the gradient estimators read it
  // product = base + planes[.][0] + 65536 * planes[.][1]. Real circuits need only the first.
  uint16_t planes[2][2][kCodes][kCodes];
  // product = residual_factors + residual_step * residual, where those factors exist.
  uint8_t residual[2][kCodes][kCodes];
  FactorData factors, residual_factors;
};

struct Multiplier {
  Spec spec;
  const void* data;  // on the device of the product

  const TableData& table() const { return *static_cast<const TableData*>(data); }
};

// Fills `data` from a [2^x_bits][2^w_bits] table that is indexed by bit pattern.
Spec prepare_table(const int32_t* table, CodeFormat x_format, CodeFormat w_format, TableData& data);

}  // namespace approx
