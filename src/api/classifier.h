#pragma once

#include "ir/module.h"

namespace kiln::detail {

/// Whether the method's first result is a row of scores for each sample, rather than a loss.
bool is_classifier(const Method& method);

/// Takes class labels too, and gives their mean cross-entropy and then the scores or, with `predicts`, the best class.
Method with_cross_entropy(Method classifier, bool predicts);

}  // namespace kiln::detail
