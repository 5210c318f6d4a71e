#pragma once

#include "formats/json.h"

namespace kiln {

/// The tensor inputs of an exported graph on whose memory layout the model's results depend, each as
/// `{tensor, order}`: its index in `inputs`, and its axes as they lay in the trace, outermost first. An example with
/// gaps or overlaps has its `strides` in place of an order. `inputs` are the schema's TensorArguments, or null.
Json required_layouts(const Json& graph, const std::vector<const Json*>& inputs);

}  // namespace kiln
