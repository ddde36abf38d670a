// The inner loops of an optimizer's step: one chunk of one tensor, in each form of storage.
#pragma once

#include "cuda/block.cuh"
#include "update.h"

namespace fastclip::cuda {

// Elements. A thread has four or five 16-byte loads in flight at each turn, of one or two.
constexpr int kUpdateChunk = 2048;

// The order of a tensor's pointers in the table.
enum Pointer { kGrad, kWeight, kExtra, kFirstSlot, kScales = kFirstSlot + kMaxSlots };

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
  static __device__ __forceinline__ int least(int a, int b) { return a < b ? a : b; }
  static __device__ __forceinline__ int most(int a, int b) { return a > b ? a : b; }
};

// Whether every tensor starts where `count` of its elements can be moved at once.
__device__ __forceinline__ bool is_aligned(void* const* tensors, int count, int grad_bytes,
                                           int weight_bytes, int extra_bytes, int slot_bytes) {
  const auto off = [&](int which, int bytes) {
    return reinterpret_cast<uintptr_t>(tensors[which]) % Math::least(count * bytes, kVectorBytes);
  };
  uintptr_t any = off(kGrad, grad_bytes) | off(kWeight, weight_bytes) | off(kExtra, extra_bytes);
#pragma unroll
  for (int slot = 0; slot < kMaxSlots; ++slot) any |= off(kFirstSlot + slot, slot_bytes);
  return !any;
}

// The plain and the master form. The dtypes are the weight's, the gradient's and the slots'.
template <class Rule, class W, class G, class S>
struct Stepper {
  using F = Compute<W>;
  static constexpr bool kMaster = !std::is_same_v<W, S>;
  static constexpr int kCount = kPerVector<S>;

  void* const* tensors;

  template <class T>
  __device__ __forceinline__ T* of(int which) const {
    return static_cast<T*>(tensors[which]);
  }

  static __device__ __forceinline__ void advance(Element<F>& x, F copy, const Pace<F>& pace) {
    if (kMaster && value_of(round_to<W>(copy)) == x.weight) x.weight = copy;
    // A float64 pace would take 24 registers, so this makes each element read it afresh.
    if (sizeof(F) == 8) asm volatile("" ::: "memory");
    clip_and_advance<Rule, Math>(x, pace);
  }

  __device__ __forceinline__ void element(int64_t at, const Pace<F>& pace) const {
    Element<F> x{value_of(of<G>(kGrad)[at]), value_of(of<W>(kWeight)[at]), {}};
    for_each_slot<Rule>(pace, [&](auto slot) {
      x.slots[slot.value] = value_of(of<S>(kFirstSlot + slot.value)[at]);
    });
    advance(x, kMaster ? of<float>(kExtra)[at] : 0, pace);
    of<W>(kWeight)[at] = round_to<W>(x.weight);
    if (kMaster) of<float>(kExtra)[at] = static_cast<float>(x.weight);
    for_each_slot<Rule>(pace, [&](auto slot) {
      of<S>(kFirstSlot + slot.value)[at] = round_to<S>(x.slots[slot.value]);
    });
  }

  __device__ __forceinline__ void pack(int64_t at, const Pace<F>& pace) const {
    using State = Pack<S, kCount>;
    const auto grads = Pack<G, kCount>::load(of<G>(kGrad) + at);
    auto weights = Pack<W, kCount>::load(of<W>(kWeight) + at);
    State copies{}, slots[kMaxSlots]{};
    if constexpr (kMaster) copies = State::load(of<float>(kExtra) + at);
    for_each_slot<Rule>(pace, [&](auto slot) {
      slots[slot.value] = State::load(of<S>(kFirstSlot + slot.value) + at);
    });
    const auto next = [&](int i) {
      Element<F> x{grads[i], weights[i], {}};
#pragma unroll
      for (int k = 0; k < Rule::kSlots; ++k) x.slots[k] = slots[k][i];
      advance(x, copies[i], pace);
      return x;
    };
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const Element<F> a = next(i), b = next(i + 1);
      weights.set_pair(i, a.weight, b.weight), copies.set_pair(i, a.weight, b.weight);
#pragma unroll
      for (int k = 0; k < Rule::kSlots; ++k) slots[k].set_pair(i, a.slots[k], b.slots[k]);
    }
    weights.store(of<W>(kWeight) + at);
    if constexpr (kMaster) copies.store(of<float>(kExtra) + at);
    for_each_slot<Rule>(
        pace, [&](auto slot) { slots[slot.value].store(of<S>(kFirstSlot + slot.value) + at); });
  }

  __device__ __forceinline__ void chunk(int64_t begin, int numel, const Pace<F>& pace) const {
    const bool aligned = is_aligned(tensors, kCount, sizeof(G), sizeof(W), 4, sizeof(S));
    const int packed = aligned ? numel / kCount * kCount : 0;
#pragma unroll 1
    for (int i = threadIdx.x * kCount; i < packed; i += kThreads * kCount) pack(begin + i, pace);
#pragma unroll 1
    for (int i = packed + threadIdx.x; i < numel; i += kThreads) element(begin + i, pace);
  }
};

// The bits of one element or of eight neighbours, each read and written as the top of a word.
template <int kItemBytes, int kCount>
struct Items {
  static constexpr int kBytes = kItemBytes * kCount, kBits = 8 * kItemBytes;
  static constexpr int kPerWord = 4 / kItemBytes;
  using One = std::conditional_t<kItemBytes == 1, uint8_t,
                                 std::conditional_t<kItemBytes == 2, uint16_t, uint32_t>>;
  using Part = Pack < uint32_t, kBytes<16 ? 2 : 4>;
  static constexpr int kParts = (kBytes + 15) / 16;

  Part parts[kParts];

  __device__ __forceinline__ void load(const void* tensor, int64_t at) {
    const One* from = static_cast<const One*>(tensor) + at;
    if constexpr (kCount == 1) {
      parts[0].words[0] = *from;
    } else {
#pragma unroll
      for (int i = 0; i < kParts; ++i) parts[i] = Part::load((const uint32_t*)from + 4 * i);
    }
  }

  __device__ __forceinline__ void store(void* tensor, int64_t at) const {
    One* to = static_cast<One*>(tensor) + at;
    if constexpr (kCount == 1) {
      *to = static_cast<One>(parts[0].words[0]);
    } else {
#pragma unroll
      for (int i = 0; i < kParts; ++i) parts[i].store((uint32_t*)to + 4 * i);
    }
  }

  __device__ __forceinline__ uint32_t operator[](int i) const {
    const uint32_t word = parts[i / kPerWord / 4].words[i / kPerWord % 4];
    return word >> i % kPerWord * kBits << (32 - kBits);
  }

  __device__ __forceinline__ void set(int i, uint32_t top) {
    uint32_t& word = parts[i / kPerWord / 4].words[i / kPerWord % 4];
    const int at = i % kPerWord * kItemBytes * 4;  // In the selector, a byte has four bits.
    const uint32_t field = ((1u << 4 * kItemBytes) - 1) << at;
    word = __byte_perm(word, top, (0x3210 & ~field) | (0x7654 >> (16 - 4 * kItemBytes) << at));
  }
};

// The remainder and the coded form.
template <class Rule, class W, bool kCoded>
struct CompactStepper {
  static constexpr bool kHalf = std::is_same_v<W, Half>, kHasRemainder = sizeof(W) == 2;
  static constexpr int kSlotBytes = kCoded ? 1 : 2;
  static constexpr int kPacked = 8;

  void* const* tensors;
  bool wide_grad;
  const uint32_t& stream;

  static __device__ __forceinline__ float gradient(uint32_t top) {
    return kHalf ? value_of(Half{static_cast<uint16_t>(top >> 16)}) : bit_cast<float>(top);
  }

  template <bool kSquares>
  static __device__ __forceinline__ float decoded(uint32_t byte, int top) {
    const int code = kSquares ? static_cast<int>(byte >> 24) : bit_cast<int>(byte) >> 24;
    const uint32_t size = Code<kSquares>::template size_of<Math>(code < 0 ? -code : code, top);
    return bit_cast<float>(size << 16 | (kSquares ? 0 : byte & 0x80000000u));
  }

  // If it is coded, a whole warp must call it, for neighbouring elements. A thread that is not
  // `inside` the tensor only takes part in finding the scales.
  template <int kCount>
  __device__ __forceinline__ void step(int64_t at, bool inside, const Pace<float>& pace) const {
    Items<sizeof(W), kCount> grads{}, weights{};
    Items<1, kCount> remainders{};
    Items<kSlotBytes, kCount> slots[kMaxSlots]{};
    Items<2, kCount> rounded[kMaxSlots]{};
    int tops[kMaxSlots] = {};
    float wide = 0;
    const bool is_wide = kCount == 1 && kHasRemainder && wide_grad;
    const auto scale = [&](int slot) -> uint8_t& {
      return static_cast<uint8_t*>(tensors[kScales])[uint64_t(at) / kBlock * Rule::kSlots + slot];
    };
    if (inside) {
      is_wide ? void(wide = static_cast<float*>(tensors[kGrad])[at])
              : grads.load(tensors[kGrad], at);
      weights.load(tensors[kWeight], at);
      if (kHasRemainder) remainders.load(tensors[kExtra], at);
      for_each_slot<Rule>(pace, [&](auto slot) {
        slots[slot.value].load(tensors[kFirstSlot + slot.value], at);
        if (kCoded) tops[slot.value] = scale(slot.value) << 7;
      });
    }

    uint32_t bits[(kCount + 1) / 2] = {};
    const auto noise = [&](int i) { return bits[i / 2] >> (kCount == 1 ? at & 1 : i & 1) * 16; };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Element<float> x{is_wide ? wide : gradient(grads[i]), bit_cast<float>(weights[i]), {}};
      if (kHasRemainder) x.weight = joined<kHalf, float>(weights[i], bit_cast<int>(remainders[i]));
      for_each_slot<Rule>(pace, [&](auto slot) {
        constexpr int k = decltype(slot)::value;
        x.slots[k] = kCoded ? decoded<(Rule::kSquares >> k & 1)>(slots[k][i], tops[k])
                            : bit_cast<float>(slots[k][i]);
      });
      clip_and_advance<Rule, Math>(x, pace);
      if (i % 2 == 0) bits[i / 2] = mixed(stream + static_cast<uint32_t>(at >> 1) + i / 2);
      const uint32_t own = noise(i) & 0xffff;
#pragma unroll
      for (int k = 0; k < Rule::kSlots; ++k) rounded[k].set(i, bits_of<uint32_t>(x.slots[k]) + own);
      if (kHasRemainder) {
        const uint32_t word = parted<kHalf, int>(x.weight, own >> 8);
        weights.set(i, word), remainders.set(i, word << 16 ^ 0x80000000u);
      } else {
        weights.set(i, bit_cast<uint32_t>(x.weight));
      }
    }
    if (inside) {
      weights.store(tensors[kWeight], at);
      if (kHasRemainder) remainders.store(tensors[kExtra], at);
    }

    for_each_slot<Rule>(pace, [&](auto slot) {
      constexpr int k = decltype(slot)::value;
      if constexpr (kCoded) {
        constexpr bool kSquares = Rule::kSquares >> k & 1;
        const auto size = [&](int i) { return static_cast<int>(rounded[k][i] >> 16 & 0x7fff); };
        int most = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) most = Math::most(most, inside ? size(i) : 0);
#pragma unroll
        for (int lanes = 1; lanes < kBlock / kCount; lanes *= 2) {
          most = Math::most(most, __shfl_xor_sync(0xffffffff, most, lanes));
        }
        const int above = scale_above(most);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const int code =
              Code<kSquares>::template of<Math, int>(size(i), above << 7, code_noise(noise(i)));
          slots[k].set(i, uint32_t(!kSquares && rounded[k][i] >> 31 ? -code : code) << 24);
        }
        if (inside) slots[k].store(tensors[kFirstSlot + k], at);
        if (inside && at % kBlock == 0) scale(k) = static_cast<uint8_t>(above);
      } else {
        rounded[k].store(tensors[kFirstSlot + k], at);
      }
    });
  }

  // A float32 gradient for a 16-bit weight is rare, and goes one element at a time.
  __device__ __forceinline__ void chunk(int64_t begin, int numel, const Pace<float>& pace) const {
    static_assert(kUpdateChunk == kThreads * kPacked && kBlock == kWarp);
    constexpr int kTogether = kCoded ? kWarp : 1;
    const bool aligned = is_aligned(tensors, kPacked, sizeof(W), sizeof(W), 1, kSlotBytes);
    const int packed = aligned && !wide_grad ? numel & -(kPacked * kTogether) : 0;
    const int own = threadIdx.x * kPacked;
    if (own < packed) step<kPacked>(begin + own, true, pace);
#pragma unroll 1
    for (int i = packed + threadIdx.x; (i & -kTogether) < numel; i += kThreads) {
      step<1>(begin + i, !kCoded || i < numel, pace);
    }
  }
};

}  // namespace fastclip::cuda
