#pragma once

#include "generate/predictor.h"

// The rows of a batch share one KV cache. Each token lies in a cell, and a mask shows each row its own.
namespace kiln::generation {

/// Gives each token that lacks one a cell that none of the histories uses. Each row's cells stay together where they
/// can, since attention reads from its first to its last. Changes nothing and returns false if they do not fit.
bool assign_cells(std::span<History* const> histories, int64_t cells);

/// The slot that each history's recurrent state goes to: the one that it is in, unless a copy has taken that.
Sizes assign_slots(std::span<History* const> histories);

}  // namespace kiln::generation
