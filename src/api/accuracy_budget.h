#pragma once

#include "ir/module.h"
#include "kiln/export.h"
#include "passes/quantize.h"

namespace kiln::detail {

/// A module at a narrow precision, and its error if that was measured.
struct Reduced {
  Module module;
  std::optional<PrecisionError> error;
};

/// Makes the module with those weights wider than the rest.
using Reducer = std::function<Module(const WiderWeights&)>;

/// Every fourth batch, from the last back, is held out of calibration.
struct SplitBatches {
  std::vector<Batch> tuning;
  std::vector<Batch> held_out;

  explicit SplitBatches(const std::vector<Batch>& batches);
};

/// Widens the layers of `module`, which is `program`'s, the most sensitive first, until `options.max_error` is met.
/// Each layer costs a call or two for each narrow format, and the search a logarithmic number of reductions. Throws
/// InputError if only float32 would do.
Reduced within_budget(const Program& program, const Module& module, const Calibration& calibration,
                      const PrecisionOptions& options, const Reducer& reduce, std::span<const ExportFormat> formats);

}  // namespace kiln::detail
