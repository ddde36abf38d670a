// An optimizer's step on one table whose gradient is sparse. It only finds each thread's elements
// and their gradient, and leaves the rest to the dense steppers.
#pragma once

#include "cuda/coalesce.cuh"
#include "cuda/decide.cuh"
#include "cuda/stepper.cuh"

namespace fastclip::cuda {

// The gradient between the rows.
__device__ const uint4 kZeros[2] = {};

// In Pace::slots, for an element that only shares its block's scale with one that moves.
constexpr uint8_t kRests = 1 << 7;

template <class Rule>
struct UnlessResting : Rule {
  template <class Math, class V, class F>
  static __device__ __forceinline__ void advance(Element<V>& x, const Pace<F>& pace) {
    if (!(pace.slots & kRests)) Rule::template advance<Math>(x, pace);
  }
};

// The first of the stored rows from `low` to `low + length` whose key is not below `key`.
__device__ __forceinline__ int64_t seek(const SparseRows& rows, int64_t low, int64_t length,
                                        int64_t key) {
#pragma unroll 1
  for (; length > 0; length /= 2) {
    const int64_t next = low + (length + 1) / 2;
    if (next <= rows.count && rows.keys[next - 1] < key) low = next;
  }
  return low;
}

// A thread's elements: where they are in the table, and in the gradient if they are there.
struct Spot {
  int64_t at, source;
  bool inside;
};

// `stored` is what `seek` gave for the row of `at`.
__device__ __forceinline__ Spot spot_of(const SparseRows& rows, int64_t at, int64_t key,
                                        int64_t stored, bool inside) {
  const bool present = inside && stored < rows.count && rows.keys[stored] == key;
  return {at, present ? at + (stored - key) * rows.width : -1, inside};
}

// Calls `visit` for the stored rows, an element at a time. If `kCoded`, a warp gets each block that
// a row reaches into, unless the row before has reached it too.
template <bool kCoded, class Visit>
__device__ __forceinline__ void across_rows(const SparseRows& rows, Visit visit) {
  const int64_t per_row = rows.lanes(kCoded ? kBlock : 1);
  across_grid(rows.count * per_row, [&](int64_t i) {
    const int64_t row = i / per_row, key = rows.keys[row], before = row ? rows.keys[row - 1] : -1;
    if (key == before || key < 0 || key >= rows.cells) return;
    const int64_t begin = key * rows.width, at = (kCoded ? begin & -kBlock : begin) + i % per_row;
    if constexpr (kCoded) {
      const int64_t block = at & -kBlock, own = at / rows.width;
      if (block < (before + 1) * rows.width || block >= begin + rows.width) return;
      visit(spot_of(rows, at, own, seek(rows, row, own - key, own), own < rows.cells));
    } else {
      visit(Spot{at, i, true});
    }
  });
}

// Calls `visit` for all of the table, `count` elements at a time, with whole warps. Each block
// takes one stretch, so that a thread's search goes on from where it was.
template <class Visit>
__device__ __forceinline__ void across_table(const SparseRows& rows, int count, Visit visit) {
  const int64_t numel = rows.cells * rows.width, turn = kThreads * count;
  const int64_t share = ((numel - 1) / turn / gridDim.x + 1) * turn, begin = blockIdx.x * share;
  int64_t stored = seek(rows, 0, rows.count, begin / rows.width);
#pragma unroll 1
  for (int64_t first = begin; first < begin + share && first < numel; first += turn) {
    const int64_t at = first + threadIdx.x * count, key = at / rows.width;
    if (stored < rows.count) stored = seek(rows, stored, key - rows.keys[stored], key);
    visit(spot_of(rows, at, key, stored, at < numel));
  }
}

// `pace` has the pace of elements that move, and then of those that rest.
template <class Rule, class W, Form kForm, bool kMovesAll>
__device__ __forceinline__ void step_rows(const Parameter& own, const SparseRows& rows,
                                          const Pace<Compute<W>>* pace, const uint32_t& stream) {
  constexpr bool kCoded = kForm == Form::coded, kCompact = kForm >= Form::remainder;
  using Plain = Stepper<Rule, W, W, std::conditional_t<kForm == Form::master, float, W>>;
  using Compact = CompactStepper<std::conditional_t<kCoded, UnlessResting<Rule>, Rule>, W, kCoded>;
  constexpr int kPacked = kCompact ? Compact::kPacked : Plain::kCount;

  const auto step = [&](Spot spot, auto count) {
    const bool present = spot.source >= 0;
    const void* grad = present ? static_cast<const W*>(rows.values) + spot.source
                               : static_cast<const void*>(kZeros);
    // The steppers add `at` to every pointer.
    void* const tensors[] = {reinterpret_cast<void*>(uintptr_t(grad) - spot.at * sizeof(W)),
                             own.weight,
                             own.extra,
                             own.slots[0],
                             own.slots[1],
                             own.slots[2],
                             own.scales};
    if (!kCoded && !spot.inside) return;
    if constexpr (kCompact) {
      Compact{tensors, false, stream}.template step<count.value>(
          spot.at, !kCoded || spot.inside, pace[kCoded && !kMovesAll && !present]);
    } else if constexpr (count.value == 1) {
      Plain{tensors}.element(spot.at, *pace);
    } else {
      Plain{tensors}.pack(spot.at, *pace);
    }
  };
  const auto singly = [&](Spot spot) { step(spot, Index<1>{}); };
  if constexpr (kMovesAll) {
    uintptr_t all = uintptr_t(rows.values) | uintptr_t(own.weight) | uintptr_t(own.extra);
    if ((all | uintptr_t(own.slots[0])) % kVectorBytes || rows.width % kPacked) {
      return across_table(rows, 1, singly);
    }
    across_table(rows, kPacked, [&](Spot spot) { step(spot, Index<kPacked>{}); });
  } else {
    across_rows<kCoded>(rows, singly);
  }
}

// With no number of blocks, ptxas would spill to fit more of them.
template <class Rule, bool kMovesAll>
__global__ void __launch_bounds__(kThreads, 1)
    row_step_kernel(const Parameter __grid_constant__ own, const Options __grid_constant__ options,
                    const SparseRows __grid_constant__ rows,
                    const Decision __grid_constant__ decision) {
  __shared__ bool skipped;
  __shared__ Pace<float> narrow[2];
  __shared__ Pace<double> wide;
  __shared__ uint32_t stream;
  const Verdict verdict = decide(decision, false);
  if (threadIdx.x == 0) {
    const float steps = own.steps ? *own.steps : -1;
    set_pace<Rule>(wide, options, read(options.lr), steps, roughness_of(own.form, own.dtype),
                   verdict.scaling);
    narrow[0] = narrow[1] = narrowed(wide);
    narrow[1].slots |= kRests;
    stream = stream_of(steps, own.place, 0), skipped = verdict.skipped;
  }
  __syncthreads();
  if (skipped) return;

  with_type(own.dtype, [&](auto type) {
    using W = decltype(type);
    if constexpr (std::is_same_v<W, double>) {
      step_rows<Rule, W, Form::plain, kMovesAll>(own, rows, &wide, stream);
    } else if (own.form == Form::coded) {
      step_rows<Rule, W, Form::coded, kMovesAll>(own, rows, narrow, stream);
    } else if (sizeof(W) == 4 || own.form == Form::plain) {
      step_rows<Rule, W, Form::plain, kMovesAll>(own, rows, narrow, stream);
    } else if (own.form == Form::remainder) {
      step_rows<Rule, W, Form::remainder, kMovesAll>(own, rows, narrow, stream);
    } else {
      step_rows<Rule, W, Form::master, kMovesAll>(own, rows, narrow, stream);
    }
  });
}

// A launch of its own, since every block of the one before reads the count.
__global__ void __launch_bounds__(kThreads)
    row_count_kernel(float* steps, const SparseRows __grid_constant__ rows,
                     const Decision __grid_constant__ decision) {
  const Verdict verdict = decide(decision, false);
  if (threadIdx.x != 0) return;
  assert((!rows.count || (rows.keys[0] >= 0 && rows.keys[rows.count - 1] < rows.cells)) &&
         "a sparse gradient's index is out of range");
  if (steps && !verdict.skipped) *steps += 1;
}

}  // namespace fastclip::cuda
