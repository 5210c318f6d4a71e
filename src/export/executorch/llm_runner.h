#pragma once

#include "formats/executorch/program.h"
#include "ir/module.h"

// ExecuTorch's stock LLM runner calls `forward(tokens, position)`, and learns the rest from methods that give
// constants.
namespace kiln::executorch {

/// Whether it has the methods that Kiln adds to a decoder-only model, for one text.
bool suits_llm_runner(const Module& module);

/// Makes `decode` the module's `forward`. The runner does not share arenas, so no other method that uses the cache
/// stays. Gives each constant method's name and results.
std::map<std::string, std::vector<pte::Value>> adapt_to_llm_runner(Module& module);

}  // namespace kiln::executorch
