// The names by which users force a kernel. Each device's settings.h gives them their settings.
#pragma once

#include <cstdint>

namespace approx {

enum class Kernel : uint8_t { Auto, Reduce, Panel, Factored, Direct, Tiled, Ordered };
constexpr const char* kKernelNames[] = {"auto",   "reduce", "panel",  "factored",
                                        "direct", "tiled",  "ordered"};

}  // namespace approx
