#include "cpu/plan.h"

namespace fastclip::cpu {
namespace {

float steps_of(const Parameter& parameter) { return parameter.steps ? *parameter.steps : -1; }

constexpr int kTensors = 3 + kMaxSlots;

}  // namespace

void Plan::prepare(const Parameter& parameter) {
  if (last_ && parameter.group == last_->group && parameter.dtype == last_->dtype &&
      parameter.form == last_->form && steps_of(parameter) == steps_of(*last_)) {
    return;
  }
  last_ = &parameter;
  const Options& options = updates_.groups[parameter.group];
  Rules::with(updates_.rule, [&](auto rule) {
    set_pace<decltype(rule)>(wide_pace_, options, options.lr.value, steps_of(parameter),
                             roughness_of(parameter.form, parameter.dtype), scaling_);
    slots_ = rule.kSlots;
  });
  pace_ = narrowed(wide_pace_);
  const bool wide = parameter.dtype == DType::float64;
  wide_ = wide ? kernels_.wide(updates_.rule) : nullptr;
  narrow_ = wide ? nullptr : kernels_.narrow(updates_.rule, parameter.dtype, parameter.form);
}

void Plan::run(const Stretch& stretch) const {
  wide_ ? wide_(stretch, wide_pace_) : narrow_(stretch, pace_);
}

void Plan::step(const Entry& grad, const Parameter& parameter, int64_t offset, int64_t numel) {
  prepare(parameter);
  const Form form = parameter.form;
  const int64_t slot_sizes[] = {item_size(parameter.dtype), 4, 2, 1};
  const int64_t slot_size = slot_sizes[static_cast<int>(form)];
  const int64_t sizes[kTensors] = {item_size(grad.src_dtype),
                                   item_size(parameter.dtype),
                                   form == Form::master ? 4 : 1,
                                   slot_size,
                                   slot_size,
                                   slot_size};
  void* at[kTensors] = {const_cast<void*>(grad.src), parameter.weight,   parameter.extra,
                        parameter.slots[0],          parameter.slots[1], parameter.slots[2]};
  uint8_t* scales = parameter.scales;
  uint32_t stream =
      stream_of(steps_of(parameter), parameter.place, updates_.groups[parameter.group].first_pair);
  const auto skip = [&](int64_t count) {
    for (int i = 0; i < kTensors; ++i) {
      if (at[i]) at[i] = static_cast<char*>(at[i]) + count * sizes[i];
    }
    if (scales) scales += count / kBlock * slots_;
    stream += static_cast<uint32_t>(count / 2);
  };
  const auto run_on = [&](void* const* each, int64_t count, uint32_t resting) {
    run({each[0],
         each[1],
         each[2],
         {each[3], each[4], each[5]},
         scales,
         count,
         stream,
         grad.src_dtype != parameter.dtype,
         resting});
  };

  const int64_t unit = form == Form::coded ? kBlock : kernels_.pack;
  const int64_t rest = numel & (unit - 1);
  skip(offset);
  if (numel > rest) run_on(at, numel - rest, 0);
  if (!rest) return;

  // The tail is stepped in a copy. The padding rests at zero, and adds nothing to a block's scale.
  skip(numel - rest);
  alignas(64) char padded[kTensors][kBlock * sizeof(double)];
  void* copies[kTensors];
  for (int i = 0; i < kTensors; ++i) {
    copies[i] = padded[i];
    if (!at[i]) continue;
    std::memset(padded[i], 0, unit * sizes[i]);
    std::memcpy(padded[i], at[i], rest * sizes[i]);
  }
  run_on(copies, unit, ~0u << rest);
  for (int i = 1; i < kTensors; ++i) {
    if (at[i]) std::memcpy(at[i], padded[i], rest * sizes[i]);
  }
}

}  // namespace fastclip::cpu
