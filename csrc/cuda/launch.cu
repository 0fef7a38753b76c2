#include <cstdio>
#include <set>
#include <stdexcept>
#include <string>

#include "core/debug.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace approx::cuda {
namespace {

// What a block may have without asking.
constexpr int kDefaultSharedBytes = 48 << 10;

void check(cudaError_t error, const char* name) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  const bool is_missing = error == cudaErrorNoKernelImageForDevice;
  throw std::runtime_error(
      std::string("CUDA error in approx_linear's ") + name + ": " + cudaGetErrorString(error) +
      (is_missing ? "; rebuild with this GPU in APPROX_LINEAR_CUDA_ARCHS"
                  : "; approx_linear.set_debug(True) shows which launch is at fault"));
}

cudaStream_t current_stream() { return static_cast<cudaStream_t>(torch_stream(current_device())); }

// Asking costs about as much as a launch, and a kernel always wants the same, so it is done once.
void allow_shared_memory(const Launch& config, const void* kernel) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  const std::pair key{current_device(), kernel};
  if (allowed.contains(key)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             config.shared_bytes),
        config.name);
  allowed.insert(key);
}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "device query");
  return value;
}

void log_and_wait(const Launch& config, cudaStream_t stream) {
  std::fprintf(stderr, "approx_linear: %s, %u x %u blocks of %d threads, %d bytes shared\n",
               config.name, config.blocks.x, config.blocks.y, config.threads, config.shared_bytes);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), config.name);
  if (capture == cudaStreamCaptureStatusNone) check(cudaStreamSynchronize(stream), config.name);
}

}  // namespace

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "device query");
  return device;
}

Device describe(int device) {
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                         attribute(cudaDevAttrComputeCapabilityMinor, device);
  if (capability < 75) {
    throw std::runtime_error("this GPU has compute capability " + std::to_string(capability / 10) +
                             "." + std::to_string(capability % 10) +
                             ", and the kernels need 7.5 (Turing) or newer; use the CPU");
  }
  return {.is_cuda = true,
          .processors = attribute(cudaDevAttrMultiProcessorCount, device),
          .capability = capability,
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
}

void launch_erased(const Launch& config, const void* kernel, void** arguments) {
  const cudaStream_t stream = current_stream();
  if (config.shared_bytes > kDefaultSharedBytes) allow_shared_memory(config, kernel);
  check(cudaLaunchKernel(kernel, config.blocks, config.threads, arguments, config.shared_bytes,
                         stream),
        config.name);
  if (debug_launches) log_and_wait(config, stream);
}

void clear(void* data, size_t bytes, size_t rows, size_t pitch) {
  const cudaStream_t stream = current_stream();
  check(rows == 1 || pitch == bytes ? cudaMemsetAsync(data, 0, bytes * rows, stream)
                                    : cudaMemset2DAsync(data, pitch, 0, bytes, rows, stream),
        "memset");
}

}  // namespace approx::cuda
