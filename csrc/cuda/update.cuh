// The second launch of an optimizer's step: the verdict, then one pass over weights and state.
#pragma once

#include "cuda/decide.cuh"

namespace fastclip::cuda {

// Elements. A thread has four or five 16-byte loads in flight at each turn, of one or two.
constexpr int kUpdateChunk = 2048;
// Adam needs more than the 64 registers that four blocks would leave a thread.
constexpr int kUpdateBlocksPerMultiprocessor = 3;

// Like Table, for gradients and their slots. The step counts are not here: see Count.
template <int kCapacity, int kGroups>
struct UpdateTable : Chunks<kCapacity> {
  static_assert(kGroups <= 16);
  struct Tensors {
    const void* grad;
    void *weight, *first, *second, *largest;
    float* master;
    int64_t numel;
  };
  struct Kind {
    uint8_t dtype : 2, wide_grad : 1, group : 4;
  };

  Kind kinds[kCapacity];
  Tensors tensors[kCapacity];
  Group groups[kGroups];

  // Takes as many as fit from `first` on, at least one. The slots of a group lie together.
  void fill(const Entries& entries, const Updates& updates, size_t first) {
    this->clear();
    for (int group = -1; first + this->count < entries.size();) {
      const int at = this->count;
      const Entry& entry = entries[first + at];
      const Slot& slot = updates.slots[first + at];
      if (at == 0 || slot.group != updates.slots[first + at - 1].group) {
        if (++group == kGroups) return;
        groups[group] = updates.groups[slot.group];
      }
      if (!this->append(entry.numel, kUpdateChunk)) return;
      kinds[at] = {static_cast<uint8_t>(slot.dtype), entry.src_dtype != slot.dtype,
                   static_cast<uint8_t>(group)};
      tensors[at] = {entry.src,    slot.weight, slot.first, slot.second,
                     slot.largest, slot.master, entry.numel};
    }
  }
};
using SmallUpdateTable = UpdateTable<48, 4>;
using LargeUpdateTable =
    std::conditional_t<(kLargeTable > kSmallTable), UpdateTable<504, 16>, SmallUpdateTable>;

struct Math {
  template <class F>
  static __device__ __forceinline__ F clamp(F x, F limit) {
    return std::fabs(x) > limit ? std::copysign(limit, x) : x;
  }
  template <class F>
  static __device__ __forceinline__ F max(F a, F b) {
    return max_or_nan(a, b);
  }
  template <class F>
  static __device__ __forceinline__ F sqrt(F x) {
    return std::sqrt(x);
  }
};

// A chunk's tensors. The dtypes are the weight's, the gradient's and the state's.
template <bool kAdam, class W, class G, class S>
struct Stepper {
  using F = Compute<W>;
  static constexpr bool kMaster = !std::is_same_v<W, S>;
  static constexpr int kCount = kPerVector<S>;

  const G* grad;
  W* weight;
  S *first, *second, *largest;
  float* master;

  template <class Tensors>
  __device__ __forceinline__ explicit Stepper(const Tensors& tensors)
      : grad(static_cast<const G*>(tensors.grad)),
        weight(static_cast<W*>(tensors.weight)),
        first(static_cast<S*>(tensors.first)),
        second(static_cast<S*>(tensors.second)),
        largest(static_cast<S*>(tensors.largest)),
        master(tensors.master) {}

  template <class T>
  static __device__ __forceinline__ uintptr_t misalignment(const T* tensor) {
    return reinterpret_cast<uintptr_t>(tensor) % (kCount * sizeof(T));
  }
  __device__ __forceinline__ bool is_aligned() const {
    return !(misalignment(grad) | misalignment(weight) | misalignment(first) |
             misalignment(second) | misalignment(largest) | misalignment(master));
  }

  static __device__ __forceinline__ Element<F> advanced(Element<F> x, F copy, const Pace<F>& pace) {
    if (kMaster && value_of(round_to<W>(copy)) == x.weight) x.weight = copy;
    // A float64 pace would take 24 registers, so this makes each element read it afresh.
    if (sizeof(F) == 8) asm volatile("" ::: "memory");
    advance<kAdam, Math>(x, pace);
    return x;
  }

  __device__ __forceinline__ void element(int64_t at, const Pace<F>& pace) const {
    const Element<F> x = advanced(
        {value_of(grad[at]), value_of(weight[at]), kAdam || first ? value_of(first[at]) : 0,
         kAdam ? value_of(second[at]) : 0, kAdam && largest ? value_of(largest[at]) : 0},
        kMaster ? master[at] : 0, pace);
    weight[at] = round_to<W>(x.weight);
    if (kMaster) master[at] = static_cast<float>(x.weight);
    if (kAdam || first) first[at] = round_to<S>(x.first);
    if (kAdam) second[at] = round_to<S>(x.second);
    if (kAdam && largest) largest[at] = round_to<S>(x.largest);
  }

  __device__ __forceinline__ void pack(int64_t at, const Pace<F>& pace) const {
    using State = Pack<S, kCount>;
    const auto grads = Pack<G, kCount>::load(grad + at);
    auto weights = Pack<W, kCount>::load(weight + at);
    State copies{}, firsts{}, seconds{}, largests{};
    if constexpr (kMaster) copies = State::load(master + at);
    if (kAdam || first) firsts = State::load(first + at);
    if (kAdam) seconds = State::load(second + at);
    if (kAdam && largest) largests = State::load(largest + at);
    const auto next = [&](int i) {
      return advanced({grads[i], weights[i], firsts[i], seconds[i], largests[i]}, copies[i], pace);
    };
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const Element<F> a = next(i), b = next(i + 1);
      weights.set_pair(i, a.weight, b.weight), copies.set_pair(i, a.weight, b.weight);
      firsts.set_pair(i, a.first, b.first), seconds.set_pair(i, a.second, b.second);
      largests.set_pair(i, a.largest, b.largest);
    }
    weights.store(weight + at);
    if constexpr (kMaster) copies.store(master + at);
    if (kAdam || first) firsts.store(first + at);
    if (kAdam) seconds.store(second + at);
    if (kAdam && largest) largests.store(largest + at);
  }

  __device__ __forceinline__ void chunk(int64_t begin, int numel, const Pace<F>& pace) const {
    const int packed = is_aligned() ? numel / kCount * kCount : 0;
#pragma unroll 1
    for (int i = threadIdx.x * kCount; i < packed; i += kThreads * kCount) pack(begin + i, pace);
#pragma unroll 1
    for (int i = packed + threadIdx.x; i < numel; i += kThreads) element(begin + i, pace);
  }
};

// `counts` has an item for each tensor of the table, or is null if none counts its steps.
template <bool kAdam, class Table>
__global__ void __launch_bounds__(kThreads, kUpdateBlocksPerMultiprocessor)
    update_kernel(const Table __grid_constant__ table, const Decision __grid_constant__ decision,
                  bool publishes, const Count* counts) {
  __shared__ double scaling[3];
  __shared__ bool skipped;
  __shared__ Pace<float> narrow;
  __shared__ Pace<double> wide;
  const Verdict verdict = decide(decision, publishes);
  if (threadIdx.x == 0) {
    skipped = verdict.skipped;
    scaling[0] = verdict.scaling.inv_scale, scaling[1] = verdict.scaling.clip_value;
    scaling[2] = verdict.scaling.factor;
  }
  __syncthreads();
  if (skipped) return;

  int tensor = -1;
  for (uint32_t done = blockIdx.x; done < table.chunks(); done += gridDim.x) {
    // Backwards, because the first launch has just left the last gradients in L2.
    const uint32_t index = table.chunks() - 1 - done;
    const int before = tensor;
    tensor = table.tensor_of(index, before < 0 ? 0 : before);
    const auto& tensors = table.tensors[tensor];
    const auto kind = table.kinds[tensor];
    const auto dtype = static_cast<DType>(kind.dtype);
    if (tensor != before) {
      __syncthreads();  // No thread still uses the last tensor's pace.
      if (threadIdx.x == 0) {
        const Group& group = table.groups[kind.group];
        const double steps = counts ? counts[tensor].before : -1;
        wide = pace_of(group, read(group.lr), steps, tensors.largest != nullptr,
                       {scaling[0], scaling[1], scaling[2]});
        narrow = narrowed(wide);
      }
      __syncthreads();
    }
    if (threadIdx.x == 0 && index == table.starts[tensor] && counts && counts[tensor].at) {
      *counts[tensor].at = counts[tensor].before + 1;
    }

    const int64_t begin = static_cast<int64_t>(index - table.starts[tensor]) * kUpdateChunk;
    const int64_t left = tensors.numel - begin;
    const int numel = left < kUpdateChunk ? static_cast<int>(left) : kUpdateChunk;
    with_type(dtype, [&](auto type) {
      using W = decltype(type);
      if constexpr (std::is_same_v<W, double>) {
        Stepper<kAdam, W, W, W>(tensors).chunk(begin, numel, wide);
      } else if (sizeof(W) == 4 || !tensors.master) {
        Stepper<kAdam, W, W, W>(tensors).chunk(begin, numel, narrow);
      } else if (kind.wide_grad) {
        Stepper<kAdam, W, float, float>(tensors).chunk(begin, numel, narrow);
      } else {
        Stepper<kAdam, W, W, float>(tensors).chunk(begin, numel, narrow);
      }
    });
  }
}

}  // namespace fastclip::cuda
