#include "export/onnx/non_max_suppression.h"

#include <cmath>

namespace kiln::onnx {

Slot write_non_max_suppression(Value x, const SlotOf& slot, const AddStep& step) {
  Graph& graph = x.graph();
  const Value given = x.operand(0);
  const Dim& count = given.size(0);
  const double threshold = x.attributes().real("threshold");
  require<UnsupportedError>(given.dtype() != DType::Float64, "it takes no float64 boxes");
  require<UnsupportedError>(threshold >= 0, "its threshold is {}, but must not be negative", threshold);
  // The overlaps are float32, so the same ones pass the nearest float32 that is not above the threshold.
  auto limit = static_cast<float>(std::min(threshold, 1.0));
  if (limit > threshold) limit = std::nextafter(limit, 0.0F);

  // ONNX puts swapped corners right. To torchvision such a box overlaps nothing, and nor does one that is not finite.
  const Value boxes = cast(given, DType::Float32);
  const Value sides = slice(boxes, 1, 2, 2) - slice(boxes, 1, 0, 2);
  const Value is_sound = (sides > 0) & (sides < HUGE_VAL);
  const Value sound = where(slice(is_sound, 1, 0, 1) & slice(is_sound, 1, 1, 1), boxes, 0);
  // The boxes are already in order, and equal scores might change it.
  const Value scores = cast(count - iota(graph, count), DType::Float32);

  const auto one = [&](DType dtype, const Operand& value) {
    return slot(reshape(value.beside(scalar(graph, dtype, 0.0)), {1}));
  };
  const Slot chosen = step("NonMaxSuppression", {slot(unsqueeze(sound, 0)), slot(reshape(scores, {1, 1, count})),
                                                 one(DType::Int64, count), one(DType::Float32, limit)});
  // Each row of that is a batch, a class and a box.
  const Slot columns = step("Transpose", {chosen});
  const Slot places = step("Gather", {columns, slot(scalar(graph, DType::Int64, 2.0))});
  const Slot others = step("Gather", {columns, slot(scalar(graph, DType::Int64, 0.0))});
  const Slot marks = step("ScatterElements", {slot(full(graph, {DType::Int64, x.shape()}, 1)), places, others});
  return step("Equal", {marks, slot(scalar(graph, DType::Int64, 0.0))});
}

}  // namespace kiln::onnx
