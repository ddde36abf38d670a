// How weights and slots are kept between steps, for the CPU and CUDA alike.
// fastclip/_rules/compact.py says the same in Python.
//
// Each function takes one element or a vector of them. `U` has 32 unsigned bits an element, `V` is
// float32, and `S` is signed, with 16 bits or more.
#pragma once

#include <cstring>

#include "entry.h"

namespace fastclip {

enum class Form : uint8_t {
  plain,      // The slots have the weight's dtype, and all is rounded to the nearest.
  master,     // A 16-bit weight has a float32 copy, and float32 slots.
  remainder,  // A 16-bit weight has a remainder byte, and bfloat16 slots.
  coded,      // The slots have 8 bits. A weight is float32, or has 16 bits and a remainder byte.
};

// The elements that share a scale.
constexpr int kBlock = 32;

// About twice the noise that random rounding keeps up in a slow average, and the same for any
// 16-bit slots. For wider ones it is their last place.
FASTCLIP_HOST_DEVICE constexpr double roughness_of(Form form, DType dtype) {
  if (form == Form::coded) return 0.25;
  if (form != Form::master && dtype < DType::float32) return 0.0625;
  return dtype == DType::float64 ? 0x1p-53 : 0x1p-24;
}

template <class To, class From>
FASTCLIP_ALWAYS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// MurmurHash3's finalizer. Elements 2i and 2i + 1 get the halves of mixed(stream + i), low first.
// An element's weight and slots share its 16 bits, since each needs only to be right on average.
template <class U>
FASTCLIP_ALWAYS_INLINE U mixed(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

FASTCLIP_ALWAYS_INLINE uint32_t stream_of(float steps, uint32_t place, uint32_t first_pair) {
  return mixed(mixed(bit_cast<uint32_t>(steps)) + (place & 0xffff) + 1) + first_pair;
}

// Five bits for a code. Its bfloat16 has been rounded with `noise` already, and neighbouring values
// of that must not all undo the first rounding. So they are spread by the golden ratio.
template <class U>
FASTCLIP_ALWAYS_INLINE U code_noise(U noise) {
  return (noise * 40503) >> 11 & 31;
}

// With a NaN's low bits cleared, so that no rounding can carry it into another number.
template <class U, class V>
FASTCLIP_ALWAYS_INLINE U bits_of(V x) {
  return x == x ? bit_cast<U>(x) : U{} + 0x7fc00000u;
}

// A weight and its remainder are one number of 24 bits: the remainder counts 256ths of the way to
// the weight's neighbour, away from zero if it is positive. So bfloat16 0x3f80 (1) and -64 are
// 0x3f7fc000, which is 1 - 2^-10. Each pair reads and writes back as itself, whatever wrote the
// weight. Both come in the top bits of a word.
template <bool kHalf, class V, class I, class U>
FASTCLIP_ALWAYS_INLINE V joined(U weight, I remainder) {
  if constexpr (kHalf) {
    const I own = bit_cast<I>(weight & 0x7fff0000u) >> 3, sum = own + (remainder >> 19);
    const I size = sum > 0 ? sum : I{};
    const V finite = size < 1 << 23 ? bit_cast<V>(size + (113 << 23)) - 0x1p-14f
                                    : bit_cast<V>(size + (112 << 23));
    const U bits = bit_cast<U>(own < 31 << 23 ? bit_cast<I>(finite) : own | 0x7f800000);
    return bit_cast<V>(bits | (weight & 0x80000000u));
  } else {
    const V alone = bit_cast<V>(weight);  // Zero and infinity take no remainder.
    return bit_cast<V>(weight + bit_cast<U>(alone + alone != alone ? remainder >> 16 : I{}));
  }
}

// The weight in the top half, and then the remainder plus 128. `noise` is below 256.
template <bool kHalf, class I, class V, class U>
FASTCLIP_ALWAYS_INLINE U parted(V x, U noise) {
  if constexpr (kHalf) {
    // Adding float16's smallest normal number gives its subnormals a fixed spacing.
    const I size = bit_cast<I>(bit_cast<U>(x) & 0x7fffffffu);
    const I capped = size < 143 << 23 ? size : I{} + (143 << 23);
    const I own = capped < 113 << 23 ? bit_cast<I>(bit_cast<V>(capped) + 0x1p-14f) - (113 << 23)
                                     : capped - (112 << 23);
    const U word = x == x ? bit_cast<U>(own) << 3 : U{} + 0x7e000000u;
    return (word | (bit_cast<U>(x) & 0x80000000u)) + (noise + 0x8000u);
  } else {
    return bits_of<U>(x) + (noise + 0x8000u);
  }
}

// A slot's 8-bit code counts down from its block's top, which is a power of two: at first 16 codes
// to an octave, and below a knee 4. Every value that it stands for is a bfloat16, and `size` is the
// bits of that one's magnitude, so an octave is 128. Code 0 is zero.
template <bool kSquares>
struct Code {
  static constexpr int kTop = kSquares ? 255 : 127;
  static constexpr int kKnee = (kSquares ? 12 : 4) * 128;
  // 27.5 octaves for squares. The others have 19.5, six more than their root, because an average
  // leaves zero by a small share of the gradient.
  static constexpr int kDeepest = (kTop - 1) * 32 - 3 * kKnee;

  // `top` is the block's scale times 128.
  template <class Math, class S>
  static FASTCLIP_ALWAYS_INLINE S size_of(S code, S top) {
    const S steps = kTop - code;
    const S size = top - Math::most(steps << 3, (steps << 5) - 3 * kKnee);
    return code != 0 ? Math::most(size, S{}) : S{};
  }

  // `noise` is below 32. What is too small errs towards a shorter step: a square becomes the
  // smallest that has a code, and any other slot becomes zero.
  template <class Math, class S>
  static FASTCLIP_ALWAYS_INLINE S of(S size, S top, S noise) {
    const S depth = top - size, held = Math::least(Math::most(depth, S{}), S{} + kDeepest);
    const S code = kTop - ((Math::least(held << 2, held + 3 * kKnee) + noise) >> 5);
    if constexpr (kSquares) {
      return size != 0 ? code : S{};
    } else {
      return depth < Math::least(top, S{} + (kDeepest + 1)) ? code : S{};
    }
  }
};

// The exponent of the first power of two that is no smaller than a block's largest size.
FASTCLIP_ALWAYS_INLINE int scale_above(int size) { return size < 0x7f80 ? (size + 127) >> 7 : 255; }

}  // namespace fastclip
