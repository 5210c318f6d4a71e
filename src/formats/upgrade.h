#pragma once

#include "ir/module.h"

namespace kiln {

/// Brings a module that was read from a .kiln file of an earlier format version up to the present one.
void upgrade(Module& module, uint32_t version);

}  // namespace kiln
