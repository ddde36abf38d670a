// Stands in for the toolkit's header, so that g++ can compile csrc/cuda/gpu.cu unchanged.
#pragma once

#define __host__
#define __device__
#define __global__
#define __shared__ static  // One block runs at a time.

#include <driver_types.h>
#include <vector_functions.h>

#include <cstring>
#include <functional>

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __forceinline__ inline
#define __grid_constant__ &  // All threads share one copy, as on a GPU.
#define __launch_bounds__(...)
#define CUDART_VERSION 12010

extern uint3 threadIdx, blockIdx;
extern dim3 gridDim;

void __syncthreads();
double __shfl_down_sync(unsigned mask, double value, int distance);
int __shfl_xor_sync(unsigned mask, int value, int lanes);

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDriverGetVersion(int* version);
const char* cudaGetErrorString(cudaError_t error);

cudaError_t run_grid(const std::function<void()>& thread, dim3 grid, dim3 block,
                     size_t parameter_bytes);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return run_grid([&] { kernel(arguments...); }, config->gridDim, config->blockDim,
                  (sizeof(Parameters) + ...));
}
