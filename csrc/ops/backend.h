// The one place that tells the CPU from the GPU.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "core/gradients.h"
#include "core/problem.h"
#include "core/tail.h"
#include "cuda/attention.h"
#include "cuda/block_gemm.h"
#include "ops/tensors.h"
#include "plan/plan.h"

namespace approx {

// What kernel choice knows of the CPU (index -1) or of a CUDA device, within the test limits.
Device describe_device(int cuda_index);

// Runs kernels on the device of a tensor, which is the current device while this lives.
class Backend {
 public:
  explicit Backend(const Tensor& tensor);

  const Device& device() const { return device_; }

  int range_parts(int64_t rows, int64_t length) const;
  void find_ranges(const RangeProblem& problem) const;
  void encode(const EncodeProblem& problem) const;
  void poison(const PoisonProblem& problem) const;
  void multiply(const Problem& problem, const Shape& shape, const Multiplier& multiplier,
                const Plan& plan, void* scratch, const Fusion& fusion) const;
  void attend(const cuda::AttentionProblem& problem, int first, int count, void* scratch) const;
  void apply_tail(const TailProblem& problem) const;
  void expand_weights(const Problem& problem, const Shape& shape, const Multiplier& multiplier,
                      void* out) const;
  void quantise_blocks(const BlockQuantiseProblem& problem) const;
  void add_blocks(const BlockAddProblem& problem) const;
  void expand_blocks(const cuda::BlockGemm& gemm, int side, const Multiplier& multiplier) const;
  void multiply_blocks(const cuda::BlockGemm& gemm, const Multiplier& multiplier) const;
  void dequantise(const DequantiseProblem& problem) const;
  void mask(const MaskProblem& problem) const;
  void stack_terms(const StackProblem& problem) const;
  void unstack_terms(const UnstackProblem& problem) const;
  void look_up(const LookupProblem& problem) const;

 private:
  Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace approx
