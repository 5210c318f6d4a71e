#pragma once

#include "ir/control.h"

namespace kiln {

/// As `repeat`, but a fixed and modest number of rounds is written out, which every target can run.
std::vector<Value> repeat_or_unroll(const Dim& rounds, std::vector<Value> operands, int64_t carried,
                                    const LoopStep& step);
/// The round's own entry along the first axis.
Value slice_for_round(Value x, Value round);

}  // namespace kiln
