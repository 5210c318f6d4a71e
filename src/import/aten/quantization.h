#pragma once

#include "import/rules.h"

namespace kiln::aten {

/// The integers `min` to `max`, and the reals that they stand for. The parameters are shaped as `quantize` takes them.
struct QuantizationGrid {
  Value scale;
  Value zero_point;
  double min;
  double max;

  /// The nearest ones to `x`, as `dtype`.
  Value numbers(Value x, DType dtype) const;
  Value reals(Value numbers) const;
};

/// With the call's `quant_min` and `quant_max`, for the whole of `x` or for each of its slices along `axis`.
QuantizationGrid grid_by_tensor(const AtenCall& call);
QuantizationGrid grid_by_channel(const AtenCall& call, Value x, Value scales, std::optional<Value> zero_points);

}  // namespace kiln::aten
