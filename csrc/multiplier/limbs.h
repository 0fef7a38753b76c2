// Where a wide multiplier's data holds the tables of its LimbSpec.
#pragma once

#include <cstdint>

#include "multiplier/multiplier.h"

namespace approx {

constexpr int kLimbGroup = 16;  // One load fetches this many terms of a code.

// Each array is indexed by kX or kW, and each table by a code's bit pattern, masked to its width.
struct LimbTables {
  const int8_t* terms[2];     // [groups][2^bits][kLimbGroup], aligned to 16; spare terms are 0
  const int64_t* offsets[2];  // [2^bits]; all 0 where the LimbSpec has none
};

// The same, in bytes from the start of the data.
struct LimbLayout {
  int64_t terms[2], offsets[2], end;
};

inline int limb_groups(const LimbSpec& limbs) {
  return (limbs.terms() + kLimbGroup - 1) / kLimbGroup;
}

inline LimbLayout limb_layout(const Spec& spec) {
  LimbLayout layout{.terms = {}, .offsets = {}, .end = spec.family_bytes()};
  for (const int operand : {kX, kW}) {
    const int64_t codes = int64_t{1} << (operand == kX ? spec.x : spec.w).bits;
    layout.terms[operand] = layout.end;
    layout.offsets[operand] = layout.end + codes * limb_groups(spec.limbs) * kLimbGroup;
    layout.end = layout.offsets[operand] + codes * int64_t{sizeof(int64_t)};
  }
  return layout;
}

// For a multiplier whose spec.limbs exists.
inline LimbTables limb_tables(const Multiplier& multiplier) {
  const LimbLayout layout = limb_layout(multiplier.spec);
  const auto* bytes = static_cast<const int8_t*>(multiplier.data);
  LimbTables tables{};
  for (const int operand : {kX, kW}) {
    tables.terms[operand] = bytes + layout.terms[operand];
    tables.offsets[operand] = reinterpret_cast<const int64_t*>(bytes + layout.offsets[operand]);
  }
  return tables;
}

}  // namespace approx
