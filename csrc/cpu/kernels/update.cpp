#include "cpu/chunk.h"
#include "cpu/pack.h"

namespace fastclip::FASTCLIP_ISA {
namespace {

// A pack's worth of 16-bit values, and of bytes.
using Halves = Vec<int16_t>;
using Unsigned = Vec<uint16_t>;
using Integers = Vec<int32_t>;
constexpr int kPackLanes = kPack<float>;
constexpr int16_t kSign = INT16_MIN, kSize = INT16_MAX;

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
  static FASTCLIP_INLINE Halves least(Halves a, Halves b) { return min(a, b); }
  static FASTCLIP_INLINE Halves most(Halves a, Halves b) { return FASTCLIP_ISA::max(a, b); }
};

// The compiler would widen and narrow half a vector at a time, and the step would then wait for the
// shuffles instead of for memory.
template <class Byte>
FASTCLIP_INLINE Halves load_bytes(const Byte* from) {
#if defined(FASTCLIP_X86) && FASTCLIP_VECTOR_BYTES > 16
  const auto bytes = load<ShortsRegister>(from);
  return std::is_signed_v<Byte> ? (Halves)FASTCLIP_X86(cvtepi8_epi16)(bytes)
                                : (Halves)FASTCLIP_X86(cvtepu8_epi16)(bytes);
#else
  return __builtin_convertvector((load<Vec<Byte, kPackLanes>>(from)), Halves);
#endif
}

// Each value fits a Byte.
template <class Byte>
FASTCLIP_INLINE void store_bytes(Byte* to, Halves x) {
#if FASTCLIP_VECTOR_BYTES == 32
  const __m128i low = _mm256_castsi256_si128((__m256i)x);
  const __m128i high = _mm256_extracti128_si256((__m256i)x, 1);
  store(to, std::is_signed_v<Byte> ? _mm_packs_epi16(low, high) : _mm_packus_epi16(low, high));
#else
  store(to, __builtin_convertvector(x, Vec<Byte, kPackLanes>));
#endif
}

// Of values that are not negative.
FASTCLIP_INLINE int largest(Halves x) {
#if defined(FASTCLIP_X86) && FASTCLIP_VECTOR_BYTES > 16
  struct {
    __m128i at[kVectorBytes / 16];
  } parts;
  store(&parts, x);
  for (int i = 1; i < kVectorBytes / 16; ++i) parts.at[0] = _mm_max_epi16(parts.at[0], parts.at[i]);
  return ~_mm_cvtsi128_si32(_mm_minpos_epu16(~parts.at[0])) & 0xffff;
#else
  int16_t most = 0;
  for (int lane = 0; lane < kPackLanes; ++lane) most = x[lane] > most ? x[lane] : most;
  return most;
#endif
}

// 16-bit values as the top halves of two vectors of words. Unless `kInOrder` those have the even
// and the odd elements, which takes no shuffle.
template <bool kInOrder>
FASTCLIP_INLINE Pack<uint32_t> raised(Halves x) {
  if constexpr (!kInOrder) return {(Words)x << 16, (Words)x & 0xffff0000};
#if FASTCLIP_VECTOR_BYTES == 32
  const __m256i crossed = _mm256_permute4x64_epi64((__m256i)x, 0xd8), zero{};
  return {(Words)_mm256_unpacklo_epi16(zero, crossed), (Words)_mm256_unpackhi_epi16(zero, crossed)};
#else
  Shorts parts[2];
  store(parts, x);
  return {__builtin_convertvector(parts[0], Words) << 16, __builtin_convertvector(parts[1], Words)
                                                              << 16};
#endif
}

// The low half of each word of `low`, and the high half of `high`.
FASTCLIP_INLINE Words blended(Words low, Words high) {
#if FASTCLIP_VECTOR_BYTES == 32
  return (Words)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa);
#else
  return (low & 0xffff) | (high & 0xffff0000);
#endif
}

template <bool kInOrder>
FASTCLIP_INLINE Halves lowered(Words a, Words b) {
  if constexpr (!kInOrder) return (Halves)blended(a >> 16, b);
#if FASTCLIP_VECTOR_BYTES == 32
  const __m256i crossed = _mm256_packus_epi32((__m256i)(a >> 16), (__m256i)(b >> 16));
  return (Halves)_mm256_permute4x64_epi64(crossed, 0xd8);
#else
  const Shorts parts[] = {__builtin_convertvector(a >> 16, Shorts),
                          __builtin_convertvector(b >> 16, Shorts)};
  return load<Halves>(parts);
#endif
}

template <class T>
FASTCLIP_INLINE Pack<Compute<T>> load_in_order(const T* from) {
  prefetch_pack(from);
  if constexpr (std::is_same_v<T, BFloat>) {
    const auto words = raised<true>(load<Halves>(from));
    return {(Floats)words.a, (Floats)words.b};
  } else {
    return load_pack<true>(from);
  }
}

template <class T>
FASTCLIP_INLINE void store_in_order(T* to, Pack<Compute<T>> x) {
  if constexpr (std::is_same_v<T, BFloat>) {
    const auto bits = [](Floats y) { return y == y ? round_to_bfloat(y) : ~0u; };
    store(to, lowered<true>(bits(x.a), bits(x.b)));
  } else {
    store_pack<true>(to, x);
  }
}

// The master copy where it rounds to the weight, and the weight where that has been overwritten.
template <class W>
FASTCLIP_INLINE Floats current(Floats copy, Floats weight) {
  if constexpr (std::is_same_v<W, Half>) return from_half(to_half(copy)) == weight ? copy : weight;
  const auto rounded = (Floats)(round_to_bfloat(copy) & 0xffff0000);
  return ((rounded == weight) & (copy == copy)) ? copy : weight;
}

// The plain and the master form, whose slots have the dtype S.
template <class Rule, class W, class S>
void update_rounding_to_nearest(const Stretch& where, const Pace<Compute<W>>& shared) {
  using F = Compute<W>;
  constexpr bool kMaster = !std::is_same_v<W, S>;
  // Copies, which no store can alias.
  const Stretch at = where;
  const Pace<F> pace = shared;
  const auto weights = static_cast<W*>(at.weight);
  const auto copies = static_cast<float*>(at.extra);

  for (int64_t i = 0; i < at.numel; i += kPack<W>) {
    Pack<F> weight = load_in_order(weights + i), grad;
    if constexpr (kMaster) {
      const Pack<F> copy = load_in_order(copies + i);
      weight = {current<W>(copy.a, weight.a), current<W>(copy.b, weight.b)};
      if (at.wide_grad) grad = load_in_order(static_cast<const float*>(at.grad) + i);
    }
    if (!kMaster || !at.wide_grad) grad = load_in_order(static_cast<const W*>(at.grad) + i);
    Element<Vec<F>> a{grad.a, weight.a, {}}, b{grad.b, weight.b, {}};
    for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
      const Pack<F> values = load_in_order(static_cast<S*>(at.slots[slot.value]) + i);
      a.slots[slot.value] = values.a, b.slots[slot.value] = values.b;
    });
    clip_and_advance<Rule, Math>(a, pace);
    clip_and_advance<Rule, Math>(b, pace);
    store_in_order(weights + i, {a.weight, b.weight});
    if constexpr (kMaster) store_in_order(copies + i, {a.weight, b.weight});
    for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
      store_in_order(static_cast<S*>(at.slots[slot.value]) + i,
                     {a.slots[slot.value], b.slots[slot.value]});
    });
  }
}

// `joined` of storage.h for bfloat16, on twice the elements at a time. NaN takes no remainder.
FASTCLIP_INLINE Pack<float> joined_in_halves(Halves weight, Halves remainder) {
  const Halves ordinary = (Halves)((Unsigned)(weight & kSize) + 0x7fff) < int16_t(0xff7f);
  const Halves low = (Halves)((Unsigned)remainder << 8) & ordinary, high = weight + (low >> 15);
  return {(Floats)blended((Words)low, (Words)high << 16),
          (Floats)blended((Words)low >> 16, (Words)high)};
}

// One pack of a weight that is float32 or has a remainder, with slots as bfloat16's bits.
template <class Rule, class W>
FASTCLIP_INLINE void step_pack(const Stretch& at, int64_t i, Halves (&slots)[kMaxSlots],
                               Words noise, const Pace<float>& pace) {
  constexpr bool kInOrder = !std::is_same_v<W, BFloat>;
  // A NaN that comes from bfloat16 or from the hardware has no low bits to clear.
  const auto bits = [](Floats x) { return kInOrder ? bits_of<Words>(x) : (Words)x; };
  const auto weights = static_cast<W*>(at.weight) + i;
  const auto remainders = static_cast<int8_t*>(at.extra) + (sizeof(W) == 2 ? i : 0);
  Pack<float> weight, grad;
  if (sizeof(W) == 4 || __builtin_expect(!at.wide_grad, 1)) {
    prefetch_pack(static_cast<const W*>(at.grad) + i);
    grad = load_pack<kInOrder>(static_cast<const W*>(at.grad) + i);
  } else {
    float ordered[kPackLanes];
    for (int lane = 0; lane < kPackLanes; ++lane) {
      ordered[kInOrder ? lane : lane / 2 + lane % 2 * kPackLanes / 2] =
          static_cast<const float*>(at.grad)[i + lane];
    }
    grad = load_pack(ordered);
    grad = {(Floats)bits_of<Words>(grad.a), (Floats)bits_of<Words>(grad.b)};
  }
  prefetch_pack(weights);
  if (sizeof(W) == 2) prefetch(remainders, 512);
  if constexpr (sizeof(W) == 4) {
    weight = load_pack(weights);
  } else if constexpr (kInOrder) {
    const auto own = raised<true>(load<Halves>(weights));
    const auto rest = raised<true>((Halves)((Unsigned)load_bytes(remainders) << 8));
    weight = {joined<true, Floats>(own.a, (Integers)rest.a),
              joined<true, Floats>(own.b, (Integers)rest.b)};
  } else {
    weight = joined_in_halves(load<Halves>(weights), load_bytes(remainders));
  }
  Element<Floats> a{grad.a, weight.a, {}}, b{grad.b, weight.b, {}};
  for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
    const auto words = raised<kInOrder>(slots[slot.value]);
    a.slots[slot.value] = (Floats)words.a, b.slots[slot.value] = (Floats)words.b;
  });
  clip_and_advance<Rule, Math>(a, pace);
  clip_and_advance<Rule, Math>(b, pace);

  Pack<uint32_t> own{noise & 0xffff, noise >> 16};
  if constexpr (kInOrder) {
    own = raised<true>((Halves)noise);
    own = {own.a >> 16, own.b >> 16};
  }
  for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
    slots[slot.value] =
        lowered<kInOrder>(bits(a.slots[slot.value]) + own.a, bits(b.slots[slot.value]) + own.b);
  });
  if constexpr (sizeof(W) == 4) {
    store_pack(weights, {a.weight, b.weight});
  } else if constexpr (kInOrder) {
    const Words first = parted<true, Integers>(a.weight, own.a >> 8);
    const Words second = parted<true, Integers>(b.weight, own.b >> 8);
    store(weights, lowered<true>(first, second));
    store_bytes(remainders, (lowered<true>(first << 16, second << 16) ^ kSign) >> 8);
  } else {  // `parted`, likewise.
    const Words first = (Words)a.weight + (own.a >> 8), second = (Words)b.weight + (own.b >> 8);
    const Halves low = (Halves)blended(first, second << 16);
    store(weights, (Unsigned)lowered<false>(first, second) + ((Unsigned)low >> 15));
    store_bytes(remainders, low >> 8);
  }
}

// The remainder form. It leaves its random bits in `noise`, unless that is null.
template <class Rule, class W>
__attribute__((noinline)) void step_at_random(const Stretch& where, const Pace<float>& shared,
                                              int16_t* noise) {
  const Stretch at = where;
  const Pace<float> pace = shared;
  Words pairs = splat(at.stream);
  for (int lane = 0; lane < kLanes<uint32_t>; ++lane) pairs[lane] += lane;

  for (int64_t i = 0; i < at.numel; i += kPackLanes, pairs += kLanes<uint32_t>) {
    Halves slots[kMaxSlots] = {};
    for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
      prefetch_pack(static_cast<BFloat*>(at.slots[slot.value]) + i);
      slots[slot.value] = load<Halves>(static_cast<BFloat*>(at.slots[slot.value]) + i);
    });
    const Words bits = mixed(pairs);
    if (noise) store(noise + i, bits);
    step_pack<Rule, W>(at, i, slots, bits, pace);
    for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
      store(static_cast<BFloat*>(at.slots[slot.value]) + i, slots[slot.value]);
    });
  }
}

template <class Rule, class W>
void update_with_remainder(const Stretch& at, const Pace<float>& pace) {
  step_at_random<Rule, W>(at, pace, nullptr);
}

// Codes are widened, stepped and narrowed again a tile at a time, in L1. As one loop the three
// would need three times the registers.
constexpr int kTile = 512;

FASTCLIP_INLINE Halves with_sign_of(Halves x, Halves model) {
#if FASTCLIP_VECTOR_BYTES == 32
  return (Halves)_mm256_sign_epi16((__m256i)x, (__m256i)model);
#else
  return model < 0 ? -x : x;
#endif
}

// One slot's codes in a tile. Its scales are `stride` apart.
template <bool kSquares>
struct Codes {
  using Byte = std::conditional_t<kSquares, uint8_t, int8_t>;

  static __attribute__((noinline)) void widen(const Byte* codes, const uint8_t* scales, int stride,
                                              int numel, int16_t* values) {
    for (int block = 0; block < numel; block += kBlock, scales += stride) {
      prefetch(codes, block + kTile);
      const Halves top = splat<int16_t>(*scales << 7);
      for (int i = block; i < block + kBlock; i += kPackLanes) {
        const Halves code = load_bytes(codes + i);
        const Halves size =
            Code<kSquares>::template size_of<Math>(kSquares ? code : with_sign_of(code, code), top);
        store(values + i, kSquares ? size : size | (code & splat(kSign)));
      }
    }
  }

  static __attribute__((noinline)) void narrow(Byte* codes, uint8_t* scales, int stride, int numel,
                                               const int16_t* values, const int16_t* noise) {
    int16_t tops[kTile / kBlock];
    for (int block = 0; block < numel / kBlock; ++block) {
      Halves most{};
      for (int i = 0; i < kBlock; i += kPackLanes) {
        most = max(most, load<Halves>(values + block * kBlock + i) & kSize);
      }
      tops[block] = (scales[block * stride] = scale_above(largest(most))) << 7;
    }
    for (int block = 0; block < numel / kBlock; ++block) {
      const Halves top = splat(tops[block]);
      for (int lane = 0; lane < kBlock; lane += kPackLanes) {
        const int i = block * kBlock + lane;
        const Halves value = load<Halves>(values + i);
        const Halves own = (Halves)code_noise(load<Unsigned>(noise + i));
        const Halves code = Code<kSquares>::template of<Math>(value & kSize, top, own);
        store_bytes(codes + i, kSquares ? code : with_sign_of(code, value));
      }
    }
  }
};

template <class Rule, class W>
void update_with_codes(const Stretch& whole, const Pace<float>& pace) {
  alignas(64) int16_t values[kMaxSlots + 1][kTile];
  int16_t* const noise = values[kMaxSlots];
  Stretch at = whole;
  for (int k = 0; k < kMaxSlots; ++k) at.slots[k] = values[k];
  for (int64_t i = 0; i < whole.numel; i += kTile) {
    at.numel = whole.numel - i < kTile ? whole.numel - i : kTile;
    at.grad = static_cast<const char*>(whole.grad) + i * (at.wide_grad ? 4 : sizeof(W));
    at.weight = static_cast<W*>(whole.weight) + i;
    if (sizeof(W) == 2) at.extra = static_cast<int8_t*>(whole.extra) + i;
    at.stream = whole.stream + static_cast<uint32_t>(i / 2);
    uint8_t* const scales = whole.scales + i / kBlock * Rule::kSlots;
    for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
      using Own = Codes<(Rule::kSquares >> slot.value & 1) != 0>;
      Own::widen(static_cast<typename Own::Byte*>(whole.slots[slot.value]) + i, scales + slot.value,
                 Rule::kSlots, at.numel, values[slot.value]);
    });
    int16_t before[kMaxSlots][kBlock];
    for (int k = 0; k < kMaxSlots && at.resting; ++k) std::memcpy(before[k], values[k], 2 * kBlock);
    step_at_random<Rule, W>(at, pace, noise);
    for (uint32_t rest = at.resting; rest; rest &= rest - 1) {
      const int lane = __builtin_ctz(rest);
      for (int k = 0; k < Rule::kSlots; ++k) values[k][lane] = before[k][lane];
    }
    for_each_slot<Rule>(pace, [&](auto slot) FASTCLIP_INLINE_LAMBDA {
      using Own = Codes<(Rule::kSquares >> slot.value & 1) != 0>;
      Own::narrow(static_cast<typename Own::Byte*>(whole.slots[slot.value]) + i,
                  scales + slot.value, Rule::kSlots, at.numel, values[slot.value], noise);
    });
  }
}

template <class Rule, class W>
UpdateKernel<float> kernel_for(Form form) {
  if (form == Form::coded) return update_with_codes<Rule, W>;
  if constexpr (sizeof(W) == 2) {
    if (form == Form::remainder) return update_with_remainder<Rule, W>;
    if (form == Form::master) return update_rounding_to_nearest<Rule, W, float>;
  }
  return update_rounding_to_nearest<Rule, W, W>;
}

UpdateKernel<float> narrow(int code, DType dtype, Form form) {
  UpdateKernel<float> kernel = nullptr;
  Rules::with(code, [&](auto rule) {
    using Rule = decltype(rule);
    kernel = dtype == DType::float32    ? kernel_for<Rule, float>(form)
             : dtype == DType::bfloat16 ? kernel_for<Rule, BFloat>(form)
                                        : kernel_for<Rule, Half>(form);
  });
  return kernel;
}

UpdateKernel<double> wide(int code) {
  UpdateKernel<double> kernel = nullptr;
  Rules::with(code, [&](auto rule) {
    kernel = update_rounding_to_nearest<decltype(rule), double, double>;
  });
  return kernel;
}

}  // namespace

const UpdateKernels update_kernels = {narrow, wide, kPackLanes};

}  // namespace fastclip::FASTCLIP_ISA
