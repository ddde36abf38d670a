// Vectors of FASTCLIP_VECTOR_BYTES bytes, for the files in kernels/.
//
// Everything here has internal linkage. Kernels must likewise avoid inline functions and templates
// from shared headers: the linker keeps one copy of each, and it might be the AVX-512 one.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined operand in its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FASTCLIP_INLINE inline __attribute__((always_inline))
// For a lambda that only prefetches: GCC would take it to do nothing, and drop its calls.
#define FASTCLIP_INLINE_LAMBDA __attribute__((always_inline))

// The prefix of this build's x86 intrinsics. It is undefined on Arm, and where AVX-512 is emulated.
#if FASTCLIP_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define FASTCLIP_X86(name) _mm512_##name
#elif FASTCLIP_VECTOR_BYTES == 32
#define FASTCLIP_X86(name) _mm256_##name
#elif FASTCLIP_VECTOR_BYTES == 16 && defined(__x86_64__)
#define FASTCLIP_X86(name) _mm_##name
#endif

namespace fastclip::FASTCLIP_ISA {
namespace {

constexpr int kVectorBytes = FASTCLIP_VECTOR_BYTES;

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vec = typename VectorOf<T, kBytes>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// Unaligned.
template <class V>
FASTCLIP_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FASTCLIP_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// The address is formed as an integer, because it can lie past the end of the array.
template <class T>
FASTCLIP_INLINE void prefetch(const T* base, int64_t offset) {
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset * sizeof(T)));
}

template <class T>
FASTCLIP_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};  // Subtracting zero keeps the sign of -0.
}

template <class V>
FASTCLIP_INLINE bool any_bit(V v) {
#if FASTCLIP_VECTOR_BYTES == 64 && defined(FASTCLIP_X86)
  return _mm512_test_epi32_mask((__m512i)v, (__m512i)v) != 0;
#elif FASTCLIP_VECTOR_BYTES == 32
  return !_mm256_testz_si256((__m256i)v, (__m256i)v);
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes<uint64_t>; ++lane) bits |= ((Vec<uint64_t>)v)[lane];
  return bits != 0;
#endif
}

#ifdef FASTCLIP_X86
FASTCLIP_INLINE Vec<float> square_root(Vec<float> x) { return FASTCLIP_X86(sqrt_ps)(x); }
FASTCLIP_INLINE Vec<double> square_root(Vec<double> x) { return FASTCLIP_X86(sqrt_pd)(x); }
#elif defined(__aarch64__)
FASTCLIP_INLINE Vec<float> square_root(Vec<float> x) { return vsqrtq_f32(x); }
FASTCLIP_INLINE Vec<double> square_root(Vec<double> x) { return vsqrtq_f64(x); }
#else
template <class V>
FASTCLIP_INLINE V square_root(V x) {
  for (size_t lane = 0; lane < sizeof x / sizeof x[0]; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return x;
}
#endif

// `b` where either is NaN, as in the x86 instructions.
#ifdef FASTCLIP_X86
FASTCLIP_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return FASTCLIP_X86(min_ps)(a, b); }
FASTCLIP_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return FASTCLIP_X86(max_ps)(a, b); }
FASTCLIP_INLINE Vec<double> min(Vec<double> a, Vec<double> b) { return FASTCLIP_X86(min_pd)(a, b); }
FASTCLIP_INLINE Vec<double> max(Vec<double> a, Vec<double> b) { return FASTCLIP_X86(max_pd)(a, b); }
#endif
template <class V>
FASTCLIP_INLINE V min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
FASTCLIP_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

}  // namespace
}  // namespace fastclip::FASTCLIP_ISA
