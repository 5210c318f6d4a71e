#pragma once

#include "ir/module.h"
#include "kiln/compile.h"
#include "passes/passes.h"

// The stages that every kind of compile starts with.
namespace kiln::detail {

StageObserver observer_for(const CompileOptions& options);
Module import_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options);
Module import_pt2(const std::string& path, const CompileOptions& options);

/// Freezes the weights that nothing writes, optimises, and makes the program.
Program finish_for_inference(Module module, const CompileOptions& options);

}  // namespace kiln::detail
