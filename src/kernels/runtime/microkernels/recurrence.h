#pragma once

#include <cstdint>
#include "core/cell.h"

// The vector code of recurrent cells.
namespace kiln::kernels {

/// One step of a recurrent layer for one entry of the batch. Gates lie `width` apart, and a state's parts
/// `part_stride`.
struct CellRow {
  Cell cell;
  int64_t width;
  const float* from_input;
  const float* from_hidden;
  int64_t part_stride;
  const float* before;
  float* after;
};

/// The way back. `incoming` is laid out like a state. `carried` has its parts side by side: it holds what later steps
/// gave the new state, and gets what the old one has but for the hidden state's product.
struct CellGradientRow {
  CellRow row;
  const float* incoming;
  float* carried;
  float* gates;
};

}  // namespace kiln::kernels
