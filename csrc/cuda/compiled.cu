#include <memory>

#include "cuda/compiled.h"
#include "cuda/functions.h"
#include "cuda/launch.cuh"
#include "multiplier/compiled.h"
#include "multiplier/functor.h"

namespace approx::cuda {
namespace {

enum KernelIndex : uint8_t { kWarmUp, kReduce, kDirect, kTiled64, kTiled128, kKernelCount };

struct Library {
  std::shared_ptr<const std::string> image;  // The driver loads each kernel on its first launch.
  const void* kernels[kKernelCount] = {};
};

CompiledFunctions<Library>& libraries() {
  static CompiledFunctions<Library> loaded;
  return loaded;
}

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error in loading a C model: ") +
                           cudaGetErrorString(error) + "; the driver must be as new as NVRTC");
}

Library open(const std::string& image, const std::vector<std::string>& names) {
#if CUDART_VERSION >= 12080
  Library library{std::make_shared<const std::string>(image)};
  cudaLibrary_t handle = nullptr;
  check(cudaLibraryLoadData(&handle, library.image->c_str(), nullptr, nullptr, 0, nullptr, nullptr,
                            0));
  for (size_t i = 0; i < names.size(); ++i) {
    cudaKernel_t kernel = nullptr;
    check(cudaLibraryGetKernel(&kernel, handle, names[i].c_str()));
    library.kernels[i] = kernel;
  }
  return library;
#else
  throw std::runtime_error(
      "this build of approx_linear cannot load a C model on a GPU; rebuild it with CUDA 12.8 or "
      "newer");
#endif
}

}  // namespace

void load_compiled(const Spec& spec, const std::string& image,
                   const std::vector<std::string>& names) {
  if (names.size() != (spec.is_float() ? kKernelCount : kTiled128)) {
    throw std::invalid_argument("expected a name for each kernel of a C model");
  }
  const int device = current_device();
  libraries().add(spec, device, open(image, names));
  launch_erased({"C model's first call", 1, 1}, libraries().find(spec, device).kernels[kWarmUp],
                nullptr);
}

void multiply_compiled(const Problem& problem, const Spec& spec, const Plan& plan, void* scratch) {
  const KernelIndex index = plan.kernel == Kernel::Reduce   ? kReduce
                            : plan.kernel == Kernel::Direct ? kDirect
                            : plan.tile == 128              ? kTiled128
                                                            : kTiled64;
  const void* kernel = libraries().find(spec, current_device()).kernels[index];
  // The compiled functor adds no members to its base.
  const FloatOperands floats{};
  const IntegerOperands integers(spec.x, spec.w);
  if (spec.is_float()) return run_function(problem, plan, scratch, kernel, &floats);
  run_function(problem, plan, scratch, kernel, &integers);
}

}  // namespace approx::cuda
