// An optimizer's step on one table whose gradient is sparse.
#pragma once

#include "rows.h"
#include "update.h"

namespace fastclip::cpu {

// Steps the first parameter of `updates`, and counts the step. The keys are distinct and in range.
void update_rows(const Updates& updates, const SparseRows& rows, Scaling scaling);

}  // namespace fastclip::cpu
