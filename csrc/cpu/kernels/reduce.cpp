#include "cpu/chunk.h"
#include "cpu/pack.h"

namespace fastclip::FASTCLIP_ISA {
namespace {

// A float32 accumulator takes this many terms before it is emptied into float64. With the
// tree that joins the accumulators, a term meets at most 16 roundings of 2^-24: under 1e-6
// for any input, and not only for random ones.
constexpr int kTerms = 12;

// Above this, the squares that a chunk lost to underflow (128K of 1e-38 at most) do not count.
constexpr double kSmallestSafeSum = 1e-25;

enum class Prepare { nothing, unscale, unscale_and_clamp };

template <class F>
using Bits = std::conditional_t<sizeof(F) == 4, int32_t, int64_t>;

template <class F>
FASTCLIP_INLINE Vec<F> magnitude(Vec<F> x) {
  return (Vec<F>)((Vec<Bits<F>>)x & ~(Vec<Bits<F>>)splat(F(-0.0)));
}

FASTCLIP_INLINE Vec<double> widen_and_fold(Vec<double> x) { return x; }
FASTCLIP_INLINE Vec<double> widen_and_fold(Vec<float> x) {
  const auto wide = __builtin_convertvector(x, Vec<double, 2 * kVectorBytes>);
  Vec<double> halves[2];
  std::memcpy(halves, &wide, sizeof wide);
  return halves[0] + halves[1];
}

// A sum of magnitudes or squares over `kPacks` independent pairs of accumulators.
template <class F, Order kOrder, int kPacks>
struct Sum {
  Pack<F> partial[kPacks] = {};
  Vec<double> total = {};

  FASTCLIP_INLINE void add(int slot, Pack<F> x) {
    partial[slot].a += kOrder == Order::l2 ? x.a * x.a : magnitude<F>(x.a);
    partial[slot].b += kOrder == Order::l2 ? x.b * x.b : magnitude<F>(x.b);
  }

  FASTCLIP_INLINE void flush() {
    static_assert(kPacks == 2 || kPacks == 4);
    Vec<F> sum = (partial[0].a + partial[0].b) + (partial[1].a + partial[1].b);
    if constexpr (kPacks == 4) sum += (partial[2].a + partial[2].b) + (partial[3].a + partial[3].b);
    total += widen_and_fold(sum);
    for (Pack<F>& pack : partial) pack = Pack<F>{};
  }

  FASTCLIP_INLINE double result() const {
    double sum = 0;
    for (int lane = 0; lane < kLanes<double>; ++lane) sum += total[lane];
    return sum;
  }
};

// The part of `sweep` that divides into whole rounds. Returns how many elements that is.
template <int kCount, int kPacks, class T, class Visit, class Flush>
FASTCLIP_INLINE int64_t sweep_streams(const T* src, int64_t numel, Visit visit, Flush flush) {
  constexpr int kRound = kCount > kPacks ? kCount : kPacks;  // Packs, over all the streams.
  constexpr int64_t kStep = kRound / kCount * kPack<T>, kSpan = kTerms * kPacks / kRound * kStep;
  const int64_t stream = numel / (kRound * kPack<T>)*kStep;
  for (int64_t at = 0; at < stream; flush()) {
    for (const int64_t stop = min(at + kSpan, stream); at < stop; at += kStep) {
#pragma GCC unroll 8
      for (int k = 0; k < kRound; ++k) {
        const T* pack = src + k % kCount * stream + at + k / kCount * kPack<T>;
        if constexpr (kCount == kLongStreams) prefetch_pack(pack);
        visit(k % kPacks, load_pack(pack));
      }
    }
  }
  return kCount * stream;
}

// Calls visit(slot, pack) over the run, with slots in [0, kPacks), and flush() before
// any slot has had more than kTerms packs. The last pack is padded with zeros.
template <int kPacks, class T, class Visit, class Flush>
FASTCLIP_INLINE void sweep(const T* src, int64_t numel, Visit visit, Flush flush) {
  const T* const end = src + numel;
  src += numel > kChunk ? sweep_streams<kLongStreams, kPacks>(src, numel, visit, flush)
                        : sweep_streams<kStreams, kPacks>(src, numel, visit, flush);
  if (src == end) return;
  for (; end - src >= kPack<T>; src += kPack<T>) visit(0, load_pack(src));
  if (src != end) visit(kPacks - 1, load_partial(src, end - src));
  flush();
}

// Magnitudes order as their bits do, with NaN above infinity.
template <class T>
Compute<T> largest_magnitude(const T* src, int64_t numel) {
  using F = Compute<T>;
  using V = Vec<Bits<F>>;
  V largest[4] = {};
  sweep<4>(
      src, numel,
      [&](int slot, Pack<F> x) {
        largest[slot] = max(largest[slot], max((V)magnitude<F>(x.a), (V)magnitude<F>(x.b)));
      },
      [] {});
  const V lanes = max(max(largest[0], largest[1]), max(largest[2], largest[3]));
  Bits<F> bits = 0;
  for (int lane = 0; lane < kLanes<F>; ++lane) bits = max(bits, lanes[lane]);
  return load<F>(&bits);
}

template <Order kOrder, Prepare kPrepare, class T>
Sums vector_sums(const T* src, int64_t numel, const Scaling& scaling) {
  using F = Compute<T>;
  constexpr bool kClamp = kPrepare == Prepare::unscale_and_clamp;
  constexpr int kPacks = kClamp ? 2 : 4;  // Eight accumulators either way.
  const Vec<F> inv_scale = splat<F>(scaling.inv_scale), clip_value = splat<F>(scaling.clip_value);
  Sum<F, kOrder, kPacks> raw, clamped;
  sweep<kPacks>(
      src, numel,
      [&](int slot, Pack<F> x) {
        if constexpr (kPrepare != Prepare::nothing) x = {x.a * inv_scale, x.b * inv_scale};
        raw.add(slot, x);
        if constexpr (kClamp) {
          clamped.add(slot,
                      {min(clip_value, magnitude<F>(x.a)), min(clip_value, magnitude<F>(x.b))});
        }
      },
      [&] {
        raw.flush();
        if constexpr (kClamp) clamped.flush();
      });
  return {raw.result(), kClamp ? clamped.result() : raw.result()};
}

// The same sums with every term in float64, for chunks that leave float32's range.
template <class T>
Sums float64_sums(const T* src, int64_t numel, Order order, const Scaling& scaling) {
  using F = Compute<T>;
  using Wide = Vec<double, kLanes<F> * sizeof(double)>;
  const Vec<F> inv_scale = splat<F>(scaling.inv_scale), clip_value = splat<F>(scaling.clip_value);
  Wide raw = {}, clamped = {};
  const auto add = [&](Wide& sum, Vec<F> x) {
    const Wide wide = __builtin_convertvector(x, Wide);
    if (order == Order::l2) {
      sum += wide * wide;
    } else {
      sum += wide;
    }
  };
  sweep<1>(
      src, numel,
      [&](int, Pack<F> x) {
        const Vec<F> a = magnitude<F>(x.a * inv_scale), b = magnitude<F>(x.b * inv_scale);
        add(raw, a), add(clamped, min(clip_value, a));
        add(raw, b), add(clamped, min(clip_value, b));
      },
      [] {});
  Sums sums{0, 0};
  for (int lane = 0; lane < kLanes<F>; ++lane) sums.raw += raw[lane], sums.clamped += clamped[lane];
  return sums;
}

template <class T>
Sums in_range(Sums sums, const T* src, int64_t numel, Order order, const Scaling& scaling) {
  // float64 has nothing wider. A NaN fails both comparisons, and needs no second look.
  if (std::is_same_v<T, double>) return sums;
  if (!(sums.raw == kInfinity || sums.clamped < kSmallestSafeSum)) return sums;
  // Chunks of zeros are common: unused embedding rows, and LoRA's first step.
  if (sums.raw == 0 && largest_magnitude(src, numel) == 0) return sums;
  return float64_sums(src, numel, order, scaling);
}

template <Order kOrder, class T>
Sums sums_of_order(const T* src, int64_t numel, const Scaling& scaling) {
  const Sums sums = scaling.clip_value != kInfinity
                        ? vector_sums<kOrder, Prepare::unscale_and_clamp>(src, numel, scaling)
                    : scaling.inv_scale != 1
                        ? vector_sums<kOrder, Prepare::unscale>(src, numel, scaling)
                        : vector_sums<kOrder, Prepare::nothing>(src, numel, scaling);
  return in_range(sums, src, numel, kOrder, scaling);
}

template <class T>
Sums reduce(const void* data, int64_t numel, Order order, const Scaling& scaling) {
  const T* src = static_cast<const T*>(data);
  if (order == Order::l2) return sums_of_order<Order::l2>(src, numel, scaling);
  if (order == Order::l1) return sums_of_order<Order::l1>(src, numel, scaling);
  // Unscaling and clamping are monotonic, so they can wait for the maximum.
  const double largest =
      __builtin_fabs(largest_magnitude(src, numel) * static_cast<Compute<T>>(scaling.inv_scale));
  return {largest, min(scaling.clip_value, largest)};
}

template <class T>
Stats stats(const void* data, int64_t numel) {
  using F = Compute<T>;
  const T* src = static_cast<const T*>(data);
  Sum<F, Order::l2, 2> squares;
  Vec<F> low = splat<F>(kInfinity), high = -low;
  Vec<Bits<F>> zeros = {};
  const int64_t whole = numel - numel % kPack<T>;  // Padding would count as zeros.
  sweep<2>(
      src, whole,
      [&](int slot, Pack<F> x) {
        squares.add(slot, x);
        low = min(low, min(x.a, x.b));
        high = max(high, max(x.a, x.b));
        zeros -= (Vec<Bits<F>>)((x.a == 0) + (x.b == 0));
      },
      [&] { squares.flush(); });

  Stats out{squares.result(), kInfinity, -kInfinity, 0, 0};
  const auto include = [&](double smallest, double largest, double zero_count) {
    out.min = min(out.min, smallest), out.max = max(out.max, largest), out.zeros += zero_count;
  };
  for (int lane = 0; lane < kLanes<F>; ++lane) include(low[lane], high[lane], zeros[lane]);
  for (int64_t i = whole; i < numel; ++i) {
    const double x = value_of(load<T>(src + i));
    out.sum_of_squares += x * x;
    include(x, x, x == 0);
  }

  const double sum = out.sum_of_squares;
  out.sum_of_squares = in_range({sum, sum}, src, numel, Order::l2, {1, kInfinity, 1}).raw;
  if (!(sum < kInfinity)) {
    Vec<Bits<F>> count = {};
    sweep<1>(
        src, numel,
        [&](int, Pack<F> x) {
          count -= (Vec<Bits<F>>)(~(magnitude<F>(x.a) < F(kInfinity)) +
                                  ~(magnitude<F>(x.b) < F(kInfinity)));
        },
        [] {});
    for (int lane = 0; lane < kLanes<F>; ++lane) out.nonfinite += count[lane];
    if (sum != sum) out.min = out.max = sum;
  }
  return out;
}

}  // namespace

const ReduceKernels reduce_kernels = {
    {reduce<Half>, reduce<BFloat>, reduce<float>, reduce<double>},
    {stats<Half>, stats<BFloat>, stats<float>, stats<double>},
};

}  // namespace fastclip::FASTCLIP_ISA
