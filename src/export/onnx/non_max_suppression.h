#pragma once

#include "export/onnx/document.h"

namespace kiln::onnx {

using SlotOf = std::function<Slot(Value)>;
using AddStep = std::function<Slot(std::string_view op, std::vector<Slot> inputs)>;

/// Writes a `non_max_suppression` around ONNX's own, which gives the indices of the boxes that stay.
Slot write_non_max_suppression(Value x, const SlotOf& slot, const AddStep& step);

}  // namespace kiln::onnx
