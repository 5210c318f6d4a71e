#pragma once

#include "engine/cpu/bind.h"

// The parts of binding a layer that a block of them uses too.
namespace kiln::engine::cpu {

/// Over the weights that the step reads, unless `packed` has values.
kernels::LayerCall call_of(const LayerStep& step, size_t result, const KernelArguments& arguments,
                           const kernels::Weights& packed);
double flops_of(const LayerStep& step, const BindContext& context);

kernels::LayerOptions options_for(const LayerStep& step, const BindContext& context);
/// The narrowest format that a step or the settings let products round their operands to.
Format products_for(const Attributes& attributes, const BindContext& context);

}  // namespace kiln::engine::cpu
