// The predicted time of each GPU kernel for 8-bit tables, with the short launches around it.
#pragma once

#include "core/device.h"
#include "cuda/scratch.h"

namespace approx::cuda {

class CostModel {
 public:
  CostModel(const Shape& shape, const Spec& spec, const Device& device);

  double seconds(const ReduceSettings& settings) const;
  double seconds(const DirectSettings& settings) const;
  double seconds(const FactoredSettings& settings) const;
  double seconds(const PanelSettings& settings) const;
  double seconds(const ResidualSettings& settings) const;

 private:
  // All of these return clocks.
  double per_processor(double clocks) const;
  double repacking(bool swapped) const;
  double layout(bool swapped) const;
  double row_sums(const Scratch& scratch) const;
  double accumulation(const Scratch& scratch, int splits, bool clears) const;
  double factored(const FactoredSettings& settings, const FactorSpec& factors) const;
  double panel(const PanelSettings& settings, int entry_bytes) const;

  double total_seconds(double main, const Scratch& scratch, int splits, bool clears) const;
  double codes(int64_t rows) const;

  const Shape& shape_;
  const Spec& spec_;
  int64_t processors_, shared_bytes_;
  double outputs_;
};

}  // namespace approx::cuda
