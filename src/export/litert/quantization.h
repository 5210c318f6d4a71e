#pragma once

#include "export/common/dequantization.h"
#include "ir/module.h"

namespace kiln::litert {

/// Gives each layer's narrow weights a form that LiteRT's kernels take: a legal `dequantize` with the outputs first,
/// which is a widening, symmetric int8 by channel, or int4 in blocks with positive float16 scales. It is marked
/// `hybrid` if the layer is to read the integers, and round its input as it runs.
void arrange_quantization(std::vector<Method>& methods, Refusals& refusals);

}  // namespace kiln::litert
