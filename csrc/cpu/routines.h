// The inner loops that each instruction set supplies. Everything around them is shared.
//
// Only these functions carry a target attribute, and they have internal linkage, so the linker can
// never pick a wide copy of an inline function for a processor that lacks its instructions.
#pragma once

#include "core/device.h"
#include "cpu/row_params.h"
#include "multiplier/multiplier.h"

namespace approx::cpu {

// Entries from one k to the next. The spare row keeps a frequent code, such as that of zero, from
// falling into the same cache set for every k.
constexpr int panel_pitch(int width) { return (kCodes + 1) * width; }

// Bit i stands for codes 8 * i to 8 * i + 7.
using Octets = uint32_t;

struct PanelRoutines {
  int width;  // columns
  int lanes;  // entries to a vector. Even lanes hold its first columns, odd lanes the others.

  // entries[code][lane] = tables[lane][code], for the codes of the given octets.
  void (*build)(const uint16_t* const* tables, Octets octets, uint16_t* entries);

  // sums[row][column] += the entries that codes[row][0 to depth) select.
  void (*add)(const uint16_t* panel, int depth, const uint8_t* codes, int code_stride, int rows,
              uint32_t* sums);
};

// An integer matrix product over 32-bit words, each of which holds 2 or 4 factors.
struct WordProduct {
  const uint32_t* rows;     // [row][word]
  const uint32_t* columns;  // [word][column]
  uint32_t* sums;           // [row][column], added to
  int row_count, words;
  int64_t row_stride, sum_stride;
};

struct FactoredRoutines {
  int factor_bytes;
  int row_bias;             // added to the factors of the rows; `add` takes it out again
  int width;                // columns
  int row_step, word_step;  // row_count and words are multiples of these
  void (*add)(const WordProduct& product);
};

struct Routines {
  Range (*find_range)(const void* values, Dtype dtype, int64_t count);

  // Returns whether every value was finite.
  bool (*quantise)(const void* values, Dtype dtype, int64_t count, const Quantiser& quantiser,
                   uint8_t* codes);

  void (*store)(const Epilogue& epilogue, const Patch<uint32_t>& patch);

  // octets[k] = at least those that codes[row][k] fall in, for every k below kPanelDepth.
  void (*find_octets)(const uint8_t* codes, int code_stride, int rows, Octets* octets);

  PanelRoutines panel, narrow_panel;
  FactoredRoutines factored;
};

const Routines& routines_for(Isa isa);

Routines portable_routines();
#ifdef __x86_64__
Routines avx2_routines();
Routines avx512_routines();
Routines amx_routines();
#endif

}  // namespace approx::cpu
