// The one way that a kernel is launched.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <type_traits>

namespace approx::cuda {

struct Launch {
  const char* name;
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

int current_device();

// Queues a kernel on torch's current stream, and throws an error that names it.
void launch_erased(const Launch& config, const void* kernel, void** arguments);

// The kernel is an ordinary argument, so it may have any number of template arguments.
template <class... Parameters>
void launch(const Launch& config, void (*kernel)(Parameters...),
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_erased(config, reinterpret_cast<const void*>(kernel), pointers);
}

// Zeroes `rows` runs of `bytes` that lie `pitch` bytes apart.
void clear(void* data, size_t bytes, size_t rows = 1, size_t pitch = 0);

}  // namespace approx::cuda
