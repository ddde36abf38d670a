#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace fastclip {

// A first byte, and the one after the last. It is never empty.
using Span = std::pair<uintptr_t, uintptr_t>;

inline bool any_overlap(std::vector<Span> spans) {
  // Allocators hand out long rising or falling runs, on which a merge sort is the quicker.
  std::stable_sort(spans.begin(), spans.end(),
                   [](const Span& a, const Span& b) { return a.first < b.first; });
  return std::adjacent_find(spans.begin(), spans.end(), [](const Span& a, const Span& b) {
           return a.second > b.first;
         }) != spans.end();
}

}  // namespace fastclip
