#pragma once

#include <memory>

#include "ir/graph.h"

namespace kiln {

/// A PyTorch tensor during import: a view of some storage whose contents later operators may replace. This is how
/// in-place operators and writes through views become pure values.
class TensorRef {
 public:
  /// New storage that holds `value`.
  explicit TensorRef(Value value) : storage_(std::make_shared<Storage>(Storage{value})), base_(value), value_(value) {}

  /// The present contents, after any write through any view of the storage.
  Value read();
  /// Without `tracks_gradient`, gradients still flow to the old contents, as after a write under no_grad.
  void write(Value value, bool tracks_gradient);
  /// Refuses later writes, since PyTorch has a view of this storage that they could not be shown to.
  void seal() { storage_->sealed = true; }

  /// Whether `value` was made from `read()` by steps that a write can be carried back through.
  bool leads_to(Value value) const;
  /// Another view of the same storage.
  TensorRef view(Value value) const;

 private:
  struct Storage {
    Value contents;
    bool sealed = false;
  };

  std::shared_ptr<Storage> storage_;
  /// `value_` is a chain of views that starts at `base_`, the storage's contents when it was last read.
  Value base_;
  Value value_;
};

}  // namespace kiln
