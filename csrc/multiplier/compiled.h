// Users' C functions, compiled at run time. A Spec holds only a function's number, which is the
// same in every process, so a stored Spec can never name an address or a file.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "multiplier/multiplier.h"

namespace approx {

// The source of cuda/function_kernels.cuh with all that it includes, for NVRTC. The build writes
// it into this binary, so it always agrees with the code that launches those kernels.
const char* function_kernels_source();

// What has been loaded for each function and device. Nothing is ever unloaded.
template <class Entry>
class CompiledFunctions {
 public:
  void add(int64_t number, int device, const Entry& entry) {
    const std::scoped_lock lock(mutex_);
    entries_.try_emplace({number, device}, entry);
  }

  Entry find(int64_t number, int device) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find({number, device});
    if (found == entries_.end()) {
      throw std::invalid_argument(
          "the multiplier or adder is a C model that this process has not loaded for this device; "
          "call approx_linear.load or load_adder on its source, and use it once on the device");
    }
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int64_t, int>, Entry> entries_;
};

}  // namespace approx
