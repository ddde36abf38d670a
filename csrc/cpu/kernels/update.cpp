#include "cpu/chunk.h"
#include "cpu/pack.h"

namespace fastclip::FASTCLIP_ISA {
namespace {

struct Math {
  template <class V, class F>
  static FASTCLIP_INLINE V clamp(V x, F limit) {
    return min(splat(limit), FASTCLIP_ISA::max(splat(-limit), x));
  }
  template <class V>
  static FASTCLIP_INLINE V max(V a, V b) {
    return a == a ? FASTCLIP_ISA::max(a, b) : a;
  }
  template <class V>
  static FASTCLIP_INLINE V sqrt(V x) {
    return square_root(x);
  }
};

// bfloat16 must keep its order beside float32 state. On AVX2 the compiler converts half a vector
// at a time, which would make the step wait for the shuffles instead of for memory.
template <class T>
FASTCLIP_INLINE Pack<Compute<T>> load_in_order(const T* from) {
#if FASTCLIP_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<T, BFloat>) {
    return {(Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16),
            (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from + 8)) << 16)};
  }
#endif
  return load_pack<true>(from);
}

template <class T>
FASTCLIP_INLINE void store_in_order(T* to, Pack<Compute<T>> x) {
#if FASTCLIP_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<T, BFloat>) {
    const auto bits = [](Floats y) { return (__m256i)((y == y ? round_to_bfloat(y) : ~0u) >> 16); };
    return store(to, _mm256_permute4x64_epi64(_mm256_packus_epi32(bits(x.a), bits(x.b)), 0xd8));
  }
#endif
  store_pack<true>(to, x);
}

// A pack of `count` elements from `at`. It is whole unless `kPartial`.
template <bool kPartial>
struct Window {
  int64_t at, count;

  template <class T>
  FASTCLIP_INLINE Pack<Compute<T>> load(const T* tensor) const {
    if constexpr (kPartial) return load_partial<true>(tensor + at, count);
    prefetch_pack(tensor + at);
    return load_in_order(tensor + at);
  }
  template <class T>
  FASTCLIP_INLINE void store(T* tensor, Pack<Compute<T>> x) const {
    kPartial ? store_partial<true>(tensor + at, count, x) : store_in_order(tensor + at, x);
  }
};

// The master copy where it rounds to the weight, and the weight where that has been overwritten.
template <class W>
FASTCLIP_INLINE Floats current(Floats copy, Floats weight) {
  if constexpr (std::is_same_v<W, Half>) return from_half(to_half(copy)) == weight ? copy : weight;
  const auto rounded = (Floats)(round_to_bfloat(copy) & 0xffff0000);
  return (rounded == weight) & (copy == copy) ? copy : weight;
}

// The dtypes are the weight's, the gradient's and the state's.
template <bool kAdam, class W, class G, class S>
void update(const void* gradient, const Slot& where, int64_t begin, int64_t end,
            const Pace<Compute<W>>& shared) {
  using F = Compute<W>;
  constexpr bool kMaster = !std::is_same_v<W, S>;
  // Copies, which no store can alias.
  const Slot slot = where;
  const Pace<F> pace = shared;
  const auto grads = static_cast<const G*>(gradient);
  const auto weights = static_cast<W*>(slot.weight);
  const auto firsts = static_cast<S*>(slot.first), seconds = static_cast<S*>(slot.second);
  const auto largests = static_cast<S*>(slot.largest);

  const auto visit = [&](auto window) FASTCLIP_INLINE_LAMBDA {
    Pack<F> weight = window.load(weights), first{}, second{}, largest{};
    const Pack<F> grad = window.load(grads);
    if constexpr (kMaster) {
      const Pack<F> copy = window.load(slot.master);
      weight = {current<W>(copy.a, weight.a), current<W>(copy.b, weight.b)};
    }
    if (kAdam || firsts) first = window.load(firsts);
    if (kAdam) second = window.load(seconds);
    if (kAdam && largests) largest = window.load(largests);
    Element<Vec<F>> a{grad.a, weight.a, first.a, second.a, largest.a};
    Element<Vec<F>> b{grad.b, weight.b, first.b, second.b, largest.b};
    advance<kAdam, Math>(a, pace);
    advance<kAdam, Math>(b, pace);
    window.store(weights, {a.weight, b.weight});
    if constexpr (kMaster) window.store(slot.master, {a.weight, b.weight});
    if (kAdam || firsts) window.store(firsts, {a.first, b.first});
    if (kAdam) window.store(seconds, {a.second, b.second});
    if (kAdam && largests) window.store(largests, {a.largest, b.largest});
  };
  for (; end - begin >= kPack<W>; begin += kPack<W>) visit(Window<false>{begin, kPack<W>});
  if (begin < end) visit(Window<true>{begin, end - begin});
}

template <bool kAdam, class W>
void update_16_bits(const Entry& grad, const Slot& slot, int64_t begin, int64_t end,
                    const Pace<float>& pace) {
  const auto kernel = !slot.master                       ? update<kAdam, W, W, W>
                      : grad.src_dtype == DType::float32 ? update<kAdam, W, float, float>
                                                         : update<kAdam, W, W, float>;
  kernel(grad.src, slot, begin, end, pace);
}

template <bool kAdam>
void narrow(const Entry& grad, const Slot& slot, int64_t begin, int64_t end,
            const Pace<float>& pace) {
  if (slot.dtype == DType::float16)
    return update_16_bits<kAdam, Half>(grad, slot, begin, end, pace);
  if (slot.dtype == DType::bfloat16) {
    return update_16_bits<kAdam, BFloat>(grad, slot, begin, end, pace);
  }
  update<kAdam, float, float, float>(grad.src, slot, begin, end, pace);
}

template <bool kAdam>
void wide(const Entry& grad, const Slot& slot, int64_t begin, int64_t end,
          const Pace<double>& pace) {
  update<kAdam, double, double, double>(grad.src, slot, begin, end, pace);
}

}  // namespace

const UpdateKernels update_kernels = {{narrow<false>, narrow<true>}, {wide<false>, wide<true>}};

}  // namespace fastclip::FASTCLIP_ISA
