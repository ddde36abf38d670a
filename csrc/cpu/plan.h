// One thread's part of a step: which kernel takes each chunk, and at what pace.
#pragma once

#include "cpu/chunk.h"

namespace fastclip::cpu {

class Plan {
 public:
  Plan(const Updates& updates, Scaling scaling) : updates_(updates), scaling_(scaling) {}

  // `offset` is a multiple of kBlock.
  void step(const Entry& grad, const Parameter& parameter, int64_t offset, int64_t numel);
  // The same in two parts, for a caller that cuts its own stretches.
  void prepare(const Parameter& parameter);
  void run(const Stretch& stretch) const;

 private:
  const Updates& updates_;
  const UpdateKernels& kernels_ = FASTCLIP_KERNELS(update_kernels);
  Scaling scaling_;
  // Neighbours mostly share a group, a form and a count, and so all of these.
  const Parameter* last_ = nullptr;
  Pace<double> wide_pace_{};
  Pace<float> pace_{};
  UpdateKernel<double> wide_ = nullptr;
  UpdateKernel<float> narrow_ = nullptr;
  int slots_ = 0;
};

}  // namespace fastclip::cpu
