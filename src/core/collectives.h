#pragma once

#include <functional>

#include "kiln/tensor.h"

namespace kiln {

/// While one lives, its thread's calls of the engine work with the other processes that train the same model.
class CollectiveScope {
 public:
  /// Replaces a tensor by its sum over the processes.
  using Sum = std::function<void(const Tensor&)>;
  /// Told of each state slot as soon as the call has written it for the last time.
  using StateWritten = std::function<void(int slot)>;

  /// Either may be empty.
  CollectiveScope(Sum sum, StateWritten state_written);
  ~CollectiveScope();
  CollectiveScope(const CollectiveScope&) = delete;
  CollectiveScope& operator=(const CollectiveScope&) = delete;

  /// Outside a scope, these do nothing.
  static void sum(const Tensor& values);
  static void note_written(int slot);

 private:
  Sum sum_;
  StateWritten state_written_;
  const CollectiveScope* outer_;
};

}  // namespace kiln
