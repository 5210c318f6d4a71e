#pragma once

#include <cstdint>

// The vector code of reductions.
namespace kiln::kernels {

/// NaN wins a maximum and a minimum, and the first of equals leads. Integers wrap.
enum class ReductionOp : uint8_t { Sum, Prod, Max, Min, ArgMax, ArgMin };
constexpr int kReductionOpCount = 6;

/// A matrix whose rows, or columns, are each folded into the total that is there already.
struct ReductionTile {
  const void* x;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  void* totals;
  /// Integers of the numbers' width, which say where each extreme is. The tile starts at `first_position`.
  void* positions = nullptr;
  int64_t first_position = 0;
};

}  // namespace kiln::kernels
