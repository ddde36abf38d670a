// Hints for the processor's caches. A step follows a backward pass, so a tensor's Python object and
// what it points to come from memory, one after the other. Asked for early, many come at once.
#pragma once

#include "entry.h"
#include "python/torch_state.h"

namespace fastclip {

// Out of line, GCC would take these to do nothing, and drop their calls.
FASTCLIP_ALWAYS_INLINE void ask_for(const void* address, int lines = 1) {
  const auto first = reinterpret_cast<uintptr_t>(address);
  for (int i = 0; i < lines; ++i) __builtin_prefetch(reinterpret_cast<void*>(first + 64 * i));
}

// A tensor's first field is the address of its C++ part. It is never followed, so another layout
// would cost time and nothing else.
FASTCLIP_ALWAYS_INLINE void ask_for_inside(PyObject* object) {
  if (is_plain(object)) ask_for(*reinterpret_cast<void* const*>(object + 1), 4);
}

}  // namespace fastclip
