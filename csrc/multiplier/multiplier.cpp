#include "multiplier/multiplier.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>

namespace approx {
namespace {

FactorSpec store_factors(const Factors& factors, FactorData& data) {
  for (size_t r = 0; r < factors.terms.size(); ++r) {
    for (int code = 0; code < kCodes; ++code) {
      data.terms[kX][r / 4][code][r % 4] = factors.terms[r].x[code];
      data.terms[kW][r / 4][code][r % 4] = factors.terms[r].w[code];
    }
  }
  std::ranges::copy(factors.x_offset, data.offsets[kX]);
  std::ranges::copy(factors.w_offset, data.offsets[kW]);
  const auto is_used = [](const auto& offset) {
    return std::ranges::any_of(offset, [](int32_t value) { return value != 0; });
  };
  return {static_cast<int>(factors.terms.size()), is_used(factors.x_offset),
          is_used(factors.w_offset)};
}

template <class Entry, class Function>
void fill_both(Entry (&by_x)[kCodes][kCodes], Entry (&by_w)[kCodes][kCodes], Function entry) {
  for (int x = 0; x < kCodes; ++x) {
    for (int w = 0; w < kCodes; ++w) by_x[x][w] = by_w[w][x] = static_cast<Entry>(entry(x, w));
  }
}

}  // namespace

Spec prepare_table(const int32_t* table, CodeFormat x_format, CodeFormat w_format,
                   TableData& data) {
  const int x_bits = x_format.bits, w_bits = w_format.bits;
  const OperandSigns signs{x_format.is_signed, w_format.is_signed};
  const auto storage = std::make_unique<Products>();
  Products& products = *storage;
  for (int x = 0; x < kCodes; ++x) {
    const int32_t* row = table + ((x % (1 << x_bits)) << w_bits);
    for (int w = 0; w < kCodes; ++w) products[x][w] = row[w % (1 << w_bits)];
  }
  const auto [lo, hi] = std::ranges::minmax(std::span(table, size_t{1} << (x_bits + w_bits)));

  Spec spec{.x = x_format, .w = w_format, .largest = std::max(-int64_t{lo}, int64_t{hi})};
  spec.table.base = lo;
  spec.table.planes = hi - spec.table.base > UINT16_MAX ? 2 : 1;

  std::memset(&data, 0, sizeof data);
  fill_both(data.products[kX], data.products[kW], [&](int x, int w) { return products[x][w]; });
  for (int plane = 0; plane < spec.table.planes; ++plane) {
    fill_both(data.planes[kX][plane], data.planes[kW][plane],
              [&](int x, int w) { return (products[x][w] - spec.table.base) >> (16 * plane); });
  }
  if (const auto factors = factorise(products, signs)) {
    spec.table.factors = store_factors(*factors, data.factors);
  }
  // Few terms beat any panel, so such a table is spared the search.
  if (spec.table.factors.exists() && spec.table.factors.terms <= 2 * kMaxResidualTerms) return spec;
  if (const auto residual = split_residual(products, signs)) {
    spec.table.residual_factors = store_factors(residual->factors, data.residual_factors);
    spec.table.residual_step = residual->step;
    fill_both(data.residual[kX], data.residual[kW],
              [&](int x, int w) { return residual->bytes[x][w]; });
  }
  return spec;
}

}  // namespace approx
