#pragma once

#include "formats/executorch/program.h"

// Views of a program for people.
namespace kiln::pte {

std::string describe(const std::vector<Value>& values, const std::vector<int>& ids);
/// One instruction a line, with each delegate's nodes under it.
std::string to_text(const Method& method);

/// JSON: each method's inputs, outputs, kernels, delegates and memory.
std::string summary_of(const Program& program);

}  // namespace kiln::pte
