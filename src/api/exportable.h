#pragma once

#include "ir/module.h"
#include "kiln/export.h"

namespace kiln::detail {

/// The module as that format's writer takes it. Only a reduced one changes: see passes/integer_regions.h.
Module exportable(const Model& model, ExportFormat format);

/// Adds to the metadata, as "kiln:interface", what a later process needs to call the file's methods.
Module with_interface(Module module, const Model& model);

}  // namespace kiln::detail
