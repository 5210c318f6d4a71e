#pragma once

#include <string>

#include "ir/module.h"

namespace kiln {

/// One node a line, with its type and the user's module. For people: nothing reads it back.
std::string to_text(const Method& method);
std::string to_text(const Module& module);

}  // namespace kiln
