#pragma once

#include "kiln/compile.h"
#include "passes/passes.h"

namespace kiln::detail {

/// `options` must outlive it.
StageObserver observer_for(const CompileOptions& options);

/// Copies the weights, unless `owner` keeps their memory alive.
Module import_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options,
                      const std::shared_ptr<void>& owner = {});
/// Reads a file of any kind that Kiln knows, going by its contents.
Module import_file(const std::string& path, const CompileOptions& options);

}  // namespace kiln::detail
