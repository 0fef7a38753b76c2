// The CUDA kernels' host wrappers, in plain C++. Each queues its work on torch's current stream of
// the current device and returns without waiting.
#pragma once

#include "core/block_scales.h"
#include "core/device.h"
#include "core/gradients.h"
#include "core/problem.h"
#include "core/shape.h"
#include "core/tail.h"
#include "cuda/settings.h"

namespace approx::cuda {

// Defined beside the operators, since nothing in this folder includes torch.
void* torch_stream(int device);

Device describe(int device);

// The parts that long rows should be cut into, so that few rows still fill a GPU.
int range_parts(int64_t rows, int64_t length);
void find_ranges(const RangeProblem& problem);
void encode(const EncodeProblem& problem);
void poison(const PoisonProblem& problem);

// The codes are laid out as the settings' Plan asks, and `scratch` has its scratch_bytes.
void multiply(const Problem& problem, const Shape& shape, const Multiplier& multiplier,
              const Settings& settings, const Device& device, void* scratch, const Fusion& fusion);

// Writes Fusion::w_terms, which takes expanded_weight_bytes(). Only the problem's weights are read.
void expand_weights(const Problem& problem, const Shape& shape, const Multiplier& multiplier,
                    void* out);
void apply_tail(const TailProblem& problem);

void quantise_blocks(const BlockQuantiseProblem& problem);
void add_blocks(const BlockAddProblem& problem);

void dequantise(const DequantiseProblem& problem);
void mask(const MaskProblem& problem);
void stack_terms(const StackProblem& problem);
void unstack_terms(const UnstackProblem& problem);
void look_up(const LookupProblem& problem);

}  // namespace approx::cuda
