#pragma once

#include "generate/search.h"

namespace kiln::generation {

/// Continues the rows to their ends, as many together as the predictor has room for.
void continue_rows(Predictor& predictor, const SearchContext& context, std::span<Row> rows);

}  // namespace kiln::generation
