#pragma once

#include "engine/plan/plan.h"

// The two ways in which a step comes to write over memory that held something else.
namespace kiln::engine {

/// Whether a dense view is the whole of a buffer in the arena.
bool covers_arena_buffer(const Plan& plan, const View& view);

/// How many times each buffer is read.
std::vector<int> read_counts(const Plan& plan);

/// A value that must end up in state or in one of the caller's inputs.
struct Store {
  NodeId node;
  View source;
  View target;
};

/// Points steps straight at the state or input that they compute, where nothing can still refuse the call or read the
/// old value. Returns the stores that are left to be copied at the end.
std::vector<Store> write_state_in_place(Plan& plan, const std::vector<Store>& stores);

/// Lets a step write over an operand that dies there, which halves the memory that it touches.
void overwrite_dead_inputs(Plan& plan);

}  // namespace kiln::engine
