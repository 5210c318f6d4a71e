#pragma once

#include "import/rules.h"

namespace kiln::aten {

Rules ctc_rules();

}  // namespace kiln::aten
