// The kernels that NVRTC instantiates for a user's C function. The build embeds this file with all
// that it includes, none of which may be a standard header.
#pragma once

#include "cuda/direct.cuh"
#include "cuda/ordered.cuh"
#include "cuda/reduce.cuh"
#include "cuda/tiled.cuh"
