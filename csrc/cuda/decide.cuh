// From partial sums to the verdict and the results. Every block of the second launch does this for
// itself, in the same order, so none waits for another and all agree to the bit.
#pragma once

#include "cuda/reduce.cuh"

namespace fastclip::cuda {

struct Decision {
  Request request;
  Results results;
  const Partial<double>* partials;  // Null if the request brings its own norm.
  unsigned count;
};

// Every thread must call it, and thread 0 gets the norms.
__device__ __forceinline__ Norms measured(const Decision& decision) {
  const Order order = decision.request.order;
  const auto add = [&](auto a, auto b) { return join(order, a, b); };
  Partial<double> sum{};
  for (unsigned i = threadIdx.x; i < decision.count; i += kThreads) {
    sum = add(sum, decision.partials[i]);
  }
  sum = join_block(sum, add);
  if (threadIdx.x != 0 || order != Order::l2) return {sum.raw, sum.clamped};
  return {std::sqrt(sum.raw), std::sqrt(sum.clamped)};
}

struct Read {
  __device__ __forceinline__ double operator()(const Scalar& scalar) const { return read(scalar); }
};

// One thread of one block calls it.
__device__ __forceinline__ void publish(const Decision& decision, Norms norms,
                                        const Verdict& verdict) {
  const Results& results = decision.results;
  const auto put = [&](void* to, double value) {
    if (!to) return;
    with_type(results.dtype, [&](auto type) {
      using T = decltype(type);
      *static_cast<T*>(to) = round_to<T>(static_cast<Compute<T>>(value));
    });
  };
  if (results.norms) *results.norms = norms;
  put(results.raw_norm, norms.raw);
  put(results.total_norm, verdict.total_norm);
  put(results.max_norm, verdict.max_norm);
  put(results.final_norm, verdict.total_norm * verdict.scaling.factor);
  if (results.found_inf) *results.found_inf = verdict.found_inf;
  if (results.skipped) *results.skipped = verdict.skipped;
  if (results.found_inf_float) *results.found_inf_float = verdict.found_inf;
  if (decision.request.skips) decision.request.skips->count(verdict.skipped);
}

// Every thread must call it, and thread 0 gets the verdict.
__device__ __forceinline__ Verdict decide(const Decision& decision, bool publishes) {
  const Request& request = decision.request;
  const Norms norms = decision.partials ? measured(decision) : Norms{};
  if (threadIdx.x != 0) return {};
  const double norm =
      decision.partials ? total_norm_of(norms, request.wide) : read(request.total_norm);
  const Verdict verdict =
      verdict_on(request, norm, read(request.max_norm), read(request.skip_above), Read{});
  if (publishes && blockIdx.x == 0) publish(decision, norms, verdict);
  return verdict;
}

}  // namespace fastclip::cuda
