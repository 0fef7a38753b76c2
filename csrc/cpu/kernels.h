// The CPU kernels. They run on torch's threads.
#pragma once

#include "core/block_scales.h"
#include "core/gradients.h"
#include "core/problem.h"
#include "core/tail.h"
#include "cpu/settings.h"
#include "multiplier/multiplier.h"

namespace approx::cpu {

// The best instruction set that is both compiled in and usable on this machine.
Isa best_isa();

int thread_count();

void find_ranges(const RangeProblem& problem, Isa isa);
void encode(const EncodeProblem& problem, Isa isa);
void poison(const PoisonProblem& problem);
void apply_tail(const TailProblem& problem, Isa isa);

// The codes are unpadded, with their channels last. Sums are made tile by tile where they are used,
// so no kernel needs scratch memory.
void multiply(const Problem& problem, const Multiplier& multiplier, const Settings& settings);

void quantise_blocks(const BlockQuantiseProblem& problem);
void add_blocks(const BlockAddProblem& problem);

void dequantise(const DequantiseProblem& problem, Isa isa);
void mask(const MaskProblem& problem);
void stack_terms(const StackProblem& problem);
void unstack_terms(const UnstackProblem& problem);
void look_up(const LookupProblem& problem);

}  // namespace approx::cpu
