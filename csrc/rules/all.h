// The rules that the kernels have. A rule's code is its position here.
#pragma once

#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/rmsprop.h"
#include "rules/sgd.h"

namespace fastclip {

template <class... Each>
struct RuleList {
  static constexpr int kCount = sizeof...(Each);
  static constexpr const char* kNames[] = {Each::kName...};
  static constexpr int kOptions[] = {Each::kOptions...};

  // Calls `visit` with a value of the rule.
  template <class Visit>
  static void with(int code, Visit visit) {
    ((code-- == 0 ? visit(Each{}) : void()), ...);
  }
};

using Rules = RuleList<Sgd, Adam, RmsProp, Adagrad>;

}  // namespace fastclip
