// A GPU on one CPU thread. Each CUDA thread is a fiber. Blocks, and the warps between two barriers,
// run in a seeded random order, so that code which relies on an order gives wrong answers.
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

// tests/cuda/emulator.py reads and sets these.
extern "C" {
struct {
  int multiprocessors = 2;
  int driver_version = 12010;
  int current_device = 0;
  int launch_error = 0;
  int outer_blocks_only = 0;  // If set, runs that many blocks at each end of a grid.
  int launches = 0;
  int parameter_bytes = 0;
} shim_state;
}

uint3 threadIdx, blockIdx;
dim3 gridDim;

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10;

enum class At { shuffle, barrier, exit };

struct Fiber {
  void* resume_point[5];
  At at;
  unsigned shuffles;
  // Two, because a lane may offer its next value before its neighbours have read the last.
  double offered[2];
  std::vector<char> stack;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
const std::function<void()>* kernel;
std::mt19937 generator(0);

// swapcontext makes a system call; these builtins save three registers. noipa keeps the optimiser
// from concluding that nothing changes across a switch.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void switch_fiber(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait(At at) {
  Fiber& self = fibers[threadIdx.x];
  self.at = at;
  switch_fiber(self.resume_point, scheduler);
}

void fiber_main() {
  for (;;) {
    wait(At::exit);
    (*kernel)();
  }
}

[[gnu::noipa]] void create_fiber(unsigned thread) {
  static ucontext_t context;
  threadIdx.x = thread;
  fibers[thread].stack.resize(kStackBytes);
  getcontext(&context);
  context.uc_stack = {fibers[thread].stack.data(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

std::vector<unsigned> in_random_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

bool together(unsigned first, unsigned count) {
  return std::all_of(fibers + first, fibers + first + count,
                     [&](const Fiber& fiber) { return fiber.at == fibers[first].at; });
}

// False if some threads wait for others that went elsewhere, which is undefined on a GPU.
bool run_block(unsigned threads) {
  do {
    for (unsigned warp : in_random_order(threads / kWarp)) {
      const unsigned first = warp * kWarp, flip = generator() % kWarp;
      do {
        for (unsigned lane = 0; lane < kWarp; ++lane) {
          threadIdx.x = first + (lane ^ flip);
          switch_fiber(scheduler, fibers[threadIdx.x].resume_point);
        }
        if (!together(first, kWarp)) return false;
      } while (fibers[first].at == At::shuffle);
    }
    if (!together(0, threads)) return false;
  } while (fibers[0].at == At::barrier);
  return true;
}

}  // namespace

void __syncthreads() { wait(At::barrier); }

double __shfl_down_sync(unsigned, double value, int distance) {
  const unsigned thread = threadIdx.x, turn = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[turn] = value;
  wait(At::shuffle);
  return thread % kWarp + distance < kWarp ? fibers[thread + distance].offered[turn] : value;
}

int __shfl_xor_sync(unsigned, int value, int lanes) {
  const unsigned thread = threadIdx.x, turn = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[turn] = value;
  wait(At::shuffle);
  return static_cast<int>(fibers[thread ^ lanes].offered[turn]);
}

cudaError_t run_grid(const std::function<void()>& thread, dim3 grid, dim3 block,
                     size_t parameter_bytes) {
  static std::mutex mutex;
  static unsigned created = 0;
  const std::lock_guard lock(mutex);
  if (shim_state.launch_error) return static_cast<cudaError_t>(shim_state.launch_error);
  if (shim_state.current_device != 0) return cudaErrorInvalidResourceHandle;
  if (grid.x == 0 || block.x > kMaxThreads || block.x % kWarp) return cudaErrorInvalidConfiguration;
  if (parameter_bytes > (shim_state.driver_version >= 12010 ? 32764 : 4096)) {
    return cudaErrorNotSupported;
  }
  ++shim_state.launches;
  shim_state.parameter_bytes = parameter_bytes;

  while (created < block.x) create_fiber(created++);
  kernel = &thread;
  gridDim = grid;
  for (unsigned index : in_random_order(grid.x)) {
    const unsigned outer = shim_state.outer_blocks_only;
    if (outer && outer <= index && index + outer < grid.x) continue;
    blockIdx.x = index;
    for (unsigned i = 0; i < block.x; ++i) fibers[i].shuffles = 0;
    if (!run_block(block.x)) {
      created = 0;  // The fibers are stuck inside the kernel.
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = shim_state.current_device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = shim_state.multiprocessors;
  if (device != 0) return cudaErrorInvalidDevice;
  return attribute == cudaDevAttrMultiProcessorCount ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = shim_state.driver_version;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "threads diverged at a barrier" : "emulated refusal";
}
