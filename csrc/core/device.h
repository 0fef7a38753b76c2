// The properties of a CPU or GPU that kernel choice and launches depend on.
#pragma once

#include <cstdint>

namespace approx {

enum class Isa : uint8_t { Portable, Avx2, Avx512, Amx };
constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512", "amx"};

struct Device {
  bool is_cuda = false;
  int processors = 1;  // multiprocessors, or torch's threads
  Isa isa = Isa::Portable;
  int capability = 0;         // 90 for Hopper
  int shared_bytes = 0;       // the most shared memory that a block may have
  int64_t scratch_bytes = 0;  // what one GEMM may allocate

  bool operator==(const Device&) const = default;
};

}  // namespace approx
