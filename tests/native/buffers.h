// What the checks of lists share: every dtype in scalar code, and a pool of two threads.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "cpu/clip.h"
#include "cpu/parallel.h"

#define CHECK(condition)                                                                        \
  if (!(condition)) {                                                                           \
    std::printf("line %d, isa %d: %s\n", __LINE__, static_cast<int>(active_isa()), #condition); \
    std::exit(1);                                                                               \
  }

namespace fastclip {
namespace {

constexpr DType kAll[] = {DType::float16, DType::bfloat16, DType::float32, DType::float64};
std::mt19937_64 rng(0);

int fraction_bits(DType dtype) { return dtype == DType::float16 ? 10 : 7; }
int infinity_code(DType dtype) { return 0x7fff >> fraction_bits(dtype) << fraction_bits(dtype); }

// Infinity's code reads as the next power of two, which is what rounding needs.
double magnitude_of(int code, DType dtype) {
  const int bits = fraction_bits(dtype), bias = (1 << (14 - bits)) - 1, exponent = code >> bits;
  const int fraction = (code & ((1 << bits) - 1)) | (exponent ? 1 << bits : 0);
  return std::ldexp(fraction, std::max(exponent, 1) - bias - bits);
}

double decode(uint16_t code, DType dtype) {
  const int rest = code & 0x7fff, top = infinity_code(dtype);
  return (code >> 15 ? -1 : 1) * (rest > top    ? NAN
                                  : rest == top ? kInfinity
                                                : magnitude_of(rest, dtype));
}

uint16_t encode(double x, DType dtype) {
  if (x != x) return 0x7fff;
  int low = 0, high = infinity_code(dtype);
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (magnitude_of(middle, dtype) <= std::abs(x) ? low : high) = middle;
  }
  const double tie = (magnitude_of(low, dtype) + magnitude_of(high, dtype)) / 2;
  const bool up = std::abs(x) > tie || (std::abs(x) == tie && low % 2);
  return (std::signbit(x) << 15) | (up ? high : low);
}

double computed(double x, DType dtype) { return rounded(x, dtype == DType::float64); }
double stored(double x, DType dtype) {
  return item_size(dtype) == 2 ? decode(encode(static_cast<float>(x), dtype), dtype)
                               : computed(x, dtype);
}

struct Buffer {
  DType dtype;
  int64_t numel;
  std::vector<char> bytes;

  Buffer(DType dtype, int64_t numel, double size = 1)
      : dtype(dtype), numel(numel), bytes(numel * item_size(dtype)) {
    for (int64_t i = 0; i < numel; ++i) set(i, size * std::normal_distribution<>()(rng));
  }
  template <class T>
  T& at(int64_t i) {
    return reinterpret_cast<T*>(bytes.data())[i];
  }
  double get(int64_t i) {
    if (item_size(dtype) == 2) return decode(at<uint16_t>(i), dtype);
    return dtype == DType::float32 ? at<float>(i) : at<double>(i);
  }
  // Inlined, it makes GCC warn of a float64 store into a buffer that is known to hold one float32.
  __attribute__((noinline)) void set(int64_t i, double x) {
    if (item_size(dtype) == 2) at<uint16_t>(i) = encode(x, dtype);
    if (dtype == DType::float32) at<float>(i) = x;
    if (dtype == DType::float64) at<double>(i) = x;
  }
  Entry into(Buffer& out) { return {bytes.data(), out.bytes.data(), numel, dtype, out.dtype}; }
};

bool near(double a, double b, double tolerance = 1e-6) {
  return a == b || (a != a && b != b) ||
         (is_finite(b) && std::abs(a - b) <= tolerance * std::abs(b));
}

int32_t on_two_threads(int64_t begin, int64_t end, int64_t, ThreadPool::Body body, void* context) {
  std::thread other(body, begin, (begin + end) / 2, context);
  body((begin + end) / 2, end, context);
  other.join();
  return 0;
}

}  // namespace
}  // namespace fastclip
