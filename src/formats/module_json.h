#pragma once

#include "formats/json.h"
#include "ir/module.h"

namespace kiln {

/// The description inside a .kiln file. It refers to tensors by their place in `tensors`.
Json module_to_json(const Module& module, std::vector<Tensor>& tensors);
Module module_from_json(const Json& json, const std::vector<Tensor>& tensors);

}  // namespace kiln
