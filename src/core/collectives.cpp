#include "core/collectives.h"

#include <utility>

namespace kiln {
namespace {

thread_local const CollectiveScope* current = nullptr;

}  // namespace

CollectiveScope::CollectiveScope(Sum sum, StateWritten state_written)
    : sum_(std::move(sum)), state_written_(std::move(state_written)), outer_(std::exchange(current, this)) {}

CollectiveScope::~CollectiveScope() { current = outer_; }

void CollectiveScope::sum(const Tensor& values) {
  if (current != nullptr && current->sum_) current->sum_(values);
}

void CollectiveScope::note_written(int slot) {
  if (current != nullptr && current->state_written_) current->state_written_(slot);
}

}  // namespace kiln
