#include "ops/backend.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>

#include "core/debug.h"
#include "cpu/kernels.h"
#include "cuda/kernels.h"

namespace approx {
namespace {

// A discarded branch of `if constexpr` needs no definitions, so the CPU build links without them.
#ifdef APPROX_LINEAR_WITH_CUDA
constexpr bool kWithCuda = true;
constexpr std::string_view kArchitectures = APPROX_LINEAR_ARCHITECTURES;
#else
constexpr bool kWithCuda = false;
constexpr std::string_view kArchitectures;
#endif

// The build lists its code as in "sm_75 sm_80 compute_80 sm_90a". A GPU runs the newest machine
// code of its own generation, or else the newest PTX that is not beyond it. Only sm_90a has wgmma.
int capability_of_code(int capability) {
  if (capability == 90 && kArchitectures.find("sm_90a") != std::string_view::npos) return 90;
  int machine = 0, ptx = 0;
  for (size_t at = 0; (at = kArchitectures.find('_', at)) != std::string_view::npos; ++at) {
    int listed = 0;
    std::from_chars(kArchitectures.data() + at + 1, kArchitectures.data() + kArchitectures.size(),
                    listed);
    if (listed > capability) continue;
    if (kArchitectures[at - 1] != 'm') ptx = std::max(ptx, listed);
    if (kArchitectures[at - 1] == 'm' && listed / 10 == capability / 10) machine = listed;
  }
  if ((machine != 0 ? machine : ptx) == 75) return 75;
  return capability == 90 ? 89 : capability;
}

}  // namespace

// Found at run time, so that the same binary also imports under a CPU-only torch.
void* cuda::torch_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (getter == nullptr || getter(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch has no current CUDA stream; install a CUDA build of torch");
  }
  return stream;
}

Device describe_device(int cuda_index) {
  Device device;
  if (cuda_index < 0) {
    device.processors = cpu::thread_count();
    device.isa = std::min(cpu::best_isa(), limits.isa);
  } else if constexpr (kWithCuda) {
    device = cuda::describe(cuda_index);
    device.capability = std::min(capability_of_code(device.capability), limits.capability);
    device.shared_bytes = std::min(device.shared_bytes, limits.shared_bytes);
  } else {
    throw std::runtime_error(
        "got a CUDA tensor, but approx_linear was built without CUDA. Install the CUDA toolkit so "
        "that nvcc is on PATH, then rebuild from the source folder with `APPROX_LINEAR_CUDA=1 pip "
        "install --force-reinstall --no-deps --no-cache-dir .`");
  }
  device.scratch_bytes = limits.scratch_bytes;
  return device;
}

Backend::Backend(const Tensor& tensor) {
  if (tensor.is_cuda()) {
    device_ = describe_device(tensor.get_device_index());
    guard_.emplace(tensor.get_device_index());
  } else if (tensor.is_cpu()) {
    device_ = describe_device(-1);
  } else {
    reject("the input is on a device without kernels; move it with .cpu() or .cuda()");
  }
}

int Backend::range_parts(int64_t rows, int64_t length) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::range_parts(rows, length);
  }
  return 1;
}

void Backend::find_ranges(const RangeProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::find_ranges(problem);
  }
  cpu::find_ranges(problem, device_.isa);
}

void Backend::encode(const EncodeProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::encode(problem);
  }
  cpu::encode(problem, device_.isa);
}

void Backend::poison(const PoisonProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::poison(problem);
  }
  cpu::poison(problem);
}

void Backend::multiply(const Problem& problem, const Shape& shape, const Multiplier& multiplier,
                       const Plan& plan, void* scratch, const Fusion& fusion) const {
  if constexpr (kWithCuda) {
    if (const auto* settings = std::get_if<cuda::Settings>(&plan.settings)) {
      return cuda::multiply(problem, shape, multiplier, *settings, device_, scratch, fusion);
    }
  }
  cpu::multiply(problem, multiplier, std::get<cpu::Settings>(plan.settings));
}

void Backend::attend([[maybe_unused]] const cuda::AttentionProblem& problem,
                     [[maybe_unused]] int first, [[maybe_unused]] int count,
                     [[maybe_unused]] void* scratch) const {
  if constexpr (kWithCuda) {
    if (device_.capability >= 80) return cuda::attend(problem, first, count, device_, scratch);
  }
  reject("fused attention needs a GPU that is Ampere or newer");
}

void Backend::apply_tail(const TailProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::apply_tail(problem);
  }
  cpu::apply_tail(problem, device_.isa);
}

void Backend::expand_weights([[maybe_unused]] const Problem& problem,
                             [[maybe_unused]] const Shape& shape,
                             [[maybe_unused]] const Multiplier& multiplier,
                             [[maybe_unused]] void* out) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) cuda::expand_weights(problem, shape, multiplier, out);
  }
}

void Backend::quantise_blocks(const BlockQuantiseProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::quantise_blocks(problem);
  }
  cpu::quantise_blocks(problem);
}

void Backend::add_blocks(const BlockAddProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::add_blocks(problem);
  }
  cpu::add_blocks(problem);
}

void Backend::expand_blocks([[maybe_unused]] const cuda::BlockGemm& gemm, [[maybe_unused]] int side,
                            [[maybe_unused]] const Multiplier& multiplier) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) cuda::expand_blocks(gemm, side, multiplier);
  }
}

void Backend::multiply_blocks([[maybe_unused]] const cuda::BlockGemm& gemm,
                              [[maybe_unused]] const Multiplier& multiplier) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) {
      gemm.is_panel ? cuda::look_up_blocks(gemm, multiplier) : cuda::multiply_blocks(gemm);
    }
  }
}

void Backend::dequantise(const DequantiseProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::dequantise(problem);
  }
  cpu::dequantise(problem, device_.isa);
}

void Backend::mask(const MaskProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::mask(problem);
  }
  cpu::mask(problem);
}

void Backend::stack_terms(const StackProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::stack_terms(problem);
  }
  cpu::stack_terms(problem);
}

void Backend::unstack_terms(const UnstackProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::unstack_terms(problem);
  }
  cpu::unstack_terms(problem);
}

void Backend::look_up(const LookupProblem& problem) const {
  if constexpr (kWithCuda) {
    if (device_.is_cuda) return cuda::look_up(problem);
  }
  cpu::look_up(problem);
}

}  // namespace approx
