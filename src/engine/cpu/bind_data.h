#pragma once

#include "engine/cpu/bind.h"

// The parts of `data_binder`.
namespace kiln::engine::cpu {

Binder resampling_binder(Op op, DType dtype);
Binder linalg_binder(Op op, DType dtype);

/// An imported graph has checked its indices already, but a file may hold any graph.
inline void require_in_range(bool holds) { require<InputError>(holds, "An index is out of range"); }

}  // namespace kiln::engine::cpu
