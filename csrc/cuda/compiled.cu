#include <memory>

#include "cuda/compiled.h"
#include "cuda/launch.cuh"
#include "multiplier/compiled.h"

namespace approx::cuda {
namespace {

constexpr size_t kKernelCount = static_cast<size_t>(CompiledKernel::Tiled128) + 1;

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

// Numbers are hashes, and 0 for whatever is built in. The result is negative, unlike any of them.
int64_t number_of_pair(const Spec& spec, const AccumulatorSpec& accumulator) {
  return ~(spec.compiled_number ^ 2 * (accumulator.compiled_number % (int64_t{1} << 61)));
}

}  // namespace

void load_ordered(const Spec& spec, const AccumulatorSpec& accumulator, const std::string& image,
                  const std::vector<std::string>& names) {
  if (names.size() != 3) throw std::invalid_argument("expected a name for each ordered kernel");
  const int64_t number = number_of_pair(spec, accumulator);
  libraries().add(number, current_device(), open(image, names));
  launch_erased({"C model's first call", 1, 1},
                libraries().find(number, current_device()).kernels[0], nullptr);
}

const void* find_ordered(const Spec& spec, const AccumulatorSpec& accumulator, bool is_direct) {
  return libraries()
      .find(number_of_pair(spec, accumulator), current_device())
      .kernels[is_direct ? 1 : 2];
}

void load_compiled(const Spec& spec, const std::string& image,
                   const std::vector<std::string>& names) {
  if (names.size() != (spec.is_float() ? kKernelCount : kKernelCount - 1)) {
    throw std::invalid_argument("expected a name for each kernel of a C model");
  }
  libraries().add(spec.compiled_number, current_device(), open(image, names));
  launch_erased({"C model's first call", 1, 1}, find_compiled(spec, CompiledKernel::WarmUp),
                nullptr);
}

const void* find_compiled(const Spec& spec, CompiledKernel kernel) {
  return libraries()
      .find(spec.compiled_number, current_device())
      .kernels[static_cast<size_t>(kernel)];
}

}  // namespace approx::cuda
