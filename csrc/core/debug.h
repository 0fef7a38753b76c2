// Switches for finding faults, and for testing paths that this machine would never choose.
#pragma once

#include <atomic>
#include <climits>

#include "core/device.h"

namespace approx {

// Log every CUDA launch and wait for it, so that a fault is charged to the right kernel.
inline std::atomic<bool> debug_launches = false;

// Caps on what a device is said to offer.
struct Limits {
  Isa isa = Isa::Amx;
  int capability = INT_MAX;
  int shared_bytes = INT_MAX;
  int64_t scratch_bytes = int64_t{384} << 20;
  int plan_rank = 0;  // run the plan of this rank, or the last, instead of the fastest
};

inline Limits limits;

}  // namespace approx
