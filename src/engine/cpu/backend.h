#pragma once

#include "engine/backend.h"
#include "kernels/runtime/cpu_context.h"

namespace kiln::engine::cpu {

struct Settings {
  kernels::CpuContext cpu;
  bool winograd = true;
  /// Keeps no second form of a weight, though it would be faster.
  bool low_memory = false;
  /// The narrowest format that a product may round its operands to.
  Format products = Format::Float32;
  /// The fewest bfloat16 parts that it may split a float32 into. Three lose nothing.
  int least_parts = 3;
};

std::unique_ptr<Backend> make_backend(const Settings& settings);

/// Whether large products gain on this CPU from operands rounded to this format.
bool gains_from(Format format, const kernels::CpuContext& cpu);

}  // namespace kiln::engine::cpu
