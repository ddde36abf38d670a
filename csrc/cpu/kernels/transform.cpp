#include "cpu/chunk.h"
#include "cpu/pack.h"

namespace fastclip::FASTCLIP_ISA {
namespace {

template <int kCount, int64_t kBlock, class T, class Visit>
FASTCLIP_INLINE int64_t visit_streams(const T* src, int64_t numel, Visit visit) {
  // An odd length, since a load waits for any recent store that is a multiple of 4 KB away.
  const int64_t blocks = numel / (kCount * kBlock);
  const int64_t stream = blocks ? ((blocks - 1) | 1) * kBlock : 0;
  for (int64_t at = 0; at < stream; at += kBlock) {
#pragma GCC unroll 2
    for (int k = 0; k < kCount; ++k) {
      if constexpr (kCount == kLongStreams) prefetch_pack(src + k * stream + at);
      visit(k * stream + at);
    }
  }
  return kCount * stream;
}

// Calls visit(offset) for each whole block, and returns how many elements that covers.
template <int64_t kBlock, class T, class Visit>
FASTCLIP_INLINE int64_t in_streams(const T* src, int64_t numel, Visit visit) {
  int64_t at = numel > kChunk ? visit_streams<kLongStreams, kBlock>(src, numel, visit)
                              : visit_streams<kStreams, kBlock>(src, numel, visit);
  for (; numel - at >= kBlock; at += kBlock) visit(at);
  return at;
}

template <class S, class D, class Map>
FASTCLIP_INLINE void map(const S* src, D* dst, int64_t numel, Map f) {
  constexpr bool kInOrder = !std::is_same_v<S, D>;
  const int64_t i = in_streams<kPack<S>>(src, numel, [&](int64_t at) {
    const auto x = load_pack<kInOrder>(src + at);
    store_pack<kInOrder>(dst + at, {f(x.a), f(x.b)});
  });
  if (i < numel) {
    const auto x = load_partial<kInOrder>(src + i, numel - i);
    store_partial<kInOrder>(dst + i, numel - i, {f(x.a), f(x.b)});
  }
}

// Applies `f` to two vectors at a time, and leaves alone those that it does not change. A value
// clamp touches few elements, and clean cache lines are never written back to memory.
template <class V, class T, class Map>
FASTCLIP_INLINE int64_t map_changes(T* data, int64_t numel, Map f) {
  V unused[2];
  return in_streams<2 * kLanes<T>>(data, numel, [&](int64_t at) {
    const V a = load<V>(data + at), b = load<V>(data + at + kLanes<T>), new_a = f(a), new_b = f(b);
    const bool changed = any_bit(((Words)a ^ (Words)new_a) | ((Words)b ^ (Words)new_b));
    // The store is redirected, not skipped: a branch here could not be predicted.
    const auto real = reinterpret_cast<uintptr_t>(data + at);
    const auto sink = reinterpret_cast<uintptr_t>(unused);
    T* to = reinterpret_cast<T*>(__builtin_expect_with_probability(changed, 1, 0.5) ? real : sink);
    store(to, new_a);
    store(to + kLanes<T>, new_b);
  });
}

// Returns how many elements it took care of. 16-bit dtypes clamp as integers, with no widening.
template <class T>
int64_t clamp_in_place(T* data, int64_t numel, double clip_value) {
  if constexpr (sizeof(T) == 2) {
    using V = Vec<int16_t>;
    const V sign = splat<int16_t>(INT16_MIN);
    const V largest = splat<int16_t>(round_to<T>(clip_value).bits) & ~sign;
    const V infinity = splat<int16_t>(round_to<T>(kInfinity).bits);
    return map_changes<V>(data, numel, [&](V x) {
      const V magnitude = x & ~sign, nan = magnitude > infinity;
      return min(magnitude, largest) | (x & (nan | sign));
    });
  } else {
    const Vec<T> high = splat<T>(clip_value), low = -high;
    return map_changes<Vec<T>>(data, numel, [&](Vec<T> x) { return min(high, max(low, x)); });
  }
}

// A NaN with an empty lower half, as store_pack requires.
template <class F>
FASTCLIP_INLINE Vec<F> multiplier(double x) {
  return splat<F>(x == x ? x : __builtin_nan(""));
}

template <class S, class D>
void transform(const void* from, void* to, int64_t numel, const Scaling& scaling) {
  using F = Compute<S>;
  const S* src = static_cast<const S*>(from);
  D* dst = static_cast<D*>(to);
  const Vec<F> inv_scale = multiplier<F>(scaling.inv_scale), factor = multiplier<F>(scaling.factor);
  const Vec<F> high = splat<F>(scaling.clip_value), low = -high;
  const auto clamp = [&](Vec<F> x) { return min(high, max(low, x)); };

  if (scaling.clip_value == kInfinity && scaling.inv_scale == 1) {
    map(src, dst, numel, [&](Vec<F> x) { return x * factor; });
  } else if (scaling.clip_value == kInfinity) {
    map(src, dst, numel, [&](Vec<F> x) { return x * inv_scale * factor; });
  } else if (scaling.inv_scale == 1 && scaling.factor == 1) {
    int64_t done = 0;
    if constexpr (std::is_same_v<S, D>) done = clamp_in_place(dst, numel, scaling.clip_value);
    map(src + done, dst + done, numel - done, clamp);
  } else {
    map(src, dst, numel, [&](Vec<F> x) { return clamp(x * inv_scale) * factor; });
  }
}

template <class T>
double round(double x) {
  return value_of(round_to<T>(x));
}

}  // namespace

const TransformKernels transform_kernels = {
    {
        {transform<Half, Half>, nullptr, transform<Half, float>, nullptr},
        {nullptr, transform<BFloat, BFloat>, transform<BFloat, float>, nullptr},
        {transform<float, Half>, transform<float, BFloat>, transform<float, float>, nullptr},
        {nullptr, nullptr, nullptr, transform<double, double>},
    },
    {round<Half>, round<BFloat>, round<float>, round<double>},
};

}  // namespace fastclip::FASTCLIP_ISA
