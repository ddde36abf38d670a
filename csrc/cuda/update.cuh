// The second launch of an optimizer's step: the verdict, then one pass over weights and state.
#pragma once

#include <algorithm>

#include "cuda/decide.cuh"
#include "cuda/stepper.cuh"

namespace fastclip::cuda {

// Adam needs more than the 64 registers that four blocks would leave a thread.
constexpr int kUpdateBlocksPerMultiprocessor = 3;

// Like Table, for gradients and their parameters. The step counts are not here: see Count.
template <int kCapacity, int kGroups>
struct UpdateTable : Chunks<kCapacity> {
  static_assert(kGroups <= 16);
  struct Kind {
    uint64_t numel : 38, place : 16, dtype : 2, form : 2, wide_grad : 1, unscales : 1, group : 4;
  };

  int stride;  // The pointers of each tensor. Only a list with scales spends room on them.
  Kind kinds[kCapacity];
  void* pointers[kCapacity * kScales];
  Options groups[kGroups];

  static int stride_of(const Updates& updates) {
    const auto is_coded = [](const Parameter& each) { return each.form == Form::coded; };
    return kScales + std::any_of(updates.parameters.begin(), updates.parameters.end(), is_coded);
  }

  // Whether all the parameters from `first` on fit.
  static bool holds(const Updates& updates, size_t first) {
    return (updates.parameters.size() - first) * stride_of(updates) <= kCapacity * kScales &&
           updates.groups.size() <= kGroups;
  }

  // Takes as many as fit from `first` on, at least one. The parameters of a group lie together.
  void fill(const Entries& entries, const Updates& updates, size_t first) {
    const auto& all = updates.parameters;
    stride = stride_of(updates);
    this->clear();
    for (int group = -1; first + this->count < entries.size();) {
      const int at = this->count;
      const Entry& entry = entries[first + at];
      const Parameter& own = all[first + at];
      if (at == 0 || own.group != all[first + at - 1].group) {
        if (++group == kGroups) return;
        groups[group] = updates.groups[own.group];
      }
      if ((at + 1) * stride > kCapacity * kScales) return;
      if (!this->append(entry.numel, kUpdateChunk)) return;
      kinds[at] = {uint64_t(entry.numel), own.place & 0xffff,           uint64_t(own.dtype),
                   uint64_t(own.form),    entry.src_dtype != own.dtype, entry.dst != nullptr,
                   uint64_t(group)};
      void** to = pointers + at * stride;
      to[kGrad] = const_cast<void*>(entry.src), to[kWeight] = own.weight, to[kExtra] = own.extra;
      std::copy_n(own.slots, kMaxSlots, to + kFirstSlot);
      if (stride > kScales) to[kScales] = own.scales;
    }
  }
};
using SmallUpdateTable = UpdateTable<48, 4>;
using LargeUpdateTable =
    std::conditional_t<(kLargeTable > kSmallTable), UpdateTable<504, 16>, SmallUpdateTable>;

template <class T>
__device__ __forceinline__ void unscale(T* grad, int numel, Compute<T> inv_scale) {
  constexpr int kEach = kUpdateChunk / kThreads;
  T own[kEach] = {};
  const int thread = threadIdx.x;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i * kThreads + thread < numel) own[i] = grad[i * kThreads + thread];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i * kThreads + thread < numel)
      grad[i * kThreads + thread] = round_to<T>(value_of(own[i]) * inv_scale);
  }
}

// `counts` has an item for each tensor of the table, or is null if none counts its steps.
template <class Rule, class Table>
__global__ void __launch_bounds__(kThreads, kUpdateBlocksPerMultiprocessor)
    update_kernel(const Table __grid_constant__ table, const Decision __grid_constant__ decision,
                  bool publishes, bool unscales, const Count* counts) {
  __shared__ double scaling[3];
  __shared__ bool skipped;
  __shared__ Pace<float> narrow;
  __shared__ Pace<double> wide;
  __shared__ uint32_t stream;
  const Verdict verdict = decide(decision, publishes);
  if (threadIdx.x == 0) {
    skipped = verdict.skipped;
    scaling[0] = verdict.scaling.inv_scale, scaling[1] = verdict.scaling.clip_value;
    scaling[2] = verdict.scaling.factor;
  }
  __syncthreads();
  if (skipped && !unscales) return;

  int tensor = -1;
  for (uint32_t done = blockIdx.x; done < table.chunks(); done += gridDim.x) {
    // Backwards, because the first launch has just left the last gradients in L2.
    const uint32_t index = table.chunks() - 1 - done;
    const int before = tensor;
    tensor = table.tensor_of(index, before < 0 ? 0 : before);
    void* const* tensors = table.pointers + tensor * table.stride;
    const auto& kind = table.kinds[tensor];
    const auto dtype = static_cast<DType>(kind.dtype);
    const auto form = static_cast<Form>(kind.form);
    if (tensor != before) {
      __syncthreads();  // No thread still uses the last tensor's pace.
      if (threadIdx.x == 0) {
        const Options& options = table.groups[kind.group];
        const float steps = counts ? counts[tensor].before : -1;
        set_pace<Rule>(wide, options, read(options.lr), steps, roughness_of(form, dtype),
                       {scaling[0], scaling[1], scaling[2]});
        narrow = narrowed(wide);
        stream = stream_of(steps, kind.place, options.first_pair);
      }
      __syncthreads();
    }

    const int64_t begin = static_cast<int64_t>(index - table.starts[tensor]) * kUpdateChunk;
    const int64_t left = kind.numel - begin;
    const int numel = left < kUpdateChunk ? static_cast<int>(left) : kUpdateChunk;
    if (!skipped) {
      if (threadIdx.x == 0 && begin == 0 && counts && counts[tensor].at) {
        *counts[tensor].at = counts[tensor].before + 1;
      }
      with_type(dtype, [&](auto type) {
        using W = decltype(type);
        if constexpr (std::is_same_v<W, double>) {
          Stepper<Rule, W, W, W>{tensors}.chunk(begin, numel, wide);
        } else if (form == Form::coded) {
          CompactStepper<Rule, W, true>{tensors, kind.wide_grad != 0, stream}.chunk(begin, numel,
                                                                                    narrow);
        } else if (sizeof(W) == 4 || form == Form::plain) {
          Stepper<Rule, W, W, W>{tensors}.chunk(begin, numel, narrow);
        } else if (form == Form::remainder) {
          CompactStepper<Rule, W, false>{tensors, kind.wide_grad != 0, stream}.chunk(begin, numel,
                                                                                     narrow);
        } else if (kind.wide_grad) {
          Stepper<Rule, W, float, float>{tensors}.chunk(begin, numel, narrow);
        } else {
          Stepper<Rule, W, W, float>{tensors}.chunk(begin, numel, narrow);
        }
      });
    }
    if (kind.unscales && scaling[0] != 1) {
      __syncthreads();  // Every thread has read its gradients, which are still in cache.
      with_type(kind.wide_grad ? DType::float32 : dtype, [&](auto type) {
        using G = decltype(type);
        unscale(static_cast<G*>(tensors[kGrad]) + begin, numel, Compute<G>(scaling[0]));
      });
    }
  }
}

}  // namespace fastclip::cuda
