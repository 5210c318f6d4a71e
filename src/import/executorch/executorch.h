#pragma once

#include "formats/executorch/program.h"
#include "ir/module.h"

namespace kiln::pte {

/// Throws UnsupportedError, naming each delegate and kernel that Kiln lacks, and FileError if it makes no sense.
Module import_program(const Program& program, int64_t seed);

}  // namespace kiln::pte
