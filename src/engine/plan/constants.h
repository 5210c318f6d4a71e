#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "ir/graph.h"

namespace kiln::engine {

/// Holds an engine's constants, which plans name by number, so that each can go once a back end has its own form of it.
class ConstantPool {
 public:
  /// Writes a constant's elements again from the back end's form.
  using Recovery = std::function<void(std::byte* plain)>;
  /// The number of each constant node that was taken from a graph.
  using Taken = std::map<NodeId, int>;

  /// Tensors over the same memory get one number.
  int add(const Tensor& constant);
  /// Leaves the graph's larger constants with their types alone.
  Taken take_from(Graph& graph);
  /// `recovered` lets graphs share what they share in the pool.
  void restore(Graph& graph, const Taken& taken, std::map<int, Tensor>& recovered) const;

  /// Ends adding. Only then may constants go, since until then their addresses name them.
  void seal();

  int64_t size_of(int index) const;
  /// Its elements in a row, which are recovered if they have gone.
  Tensor get(int index) const;
  /// The same, kept for good.
  std::byte* pin(int index);
  /// Calls `pack(elements, are_spent)`. If the pool is to let go of them for the sake of `recovery`, which may be null,
  /// they are spent, and `pack` may discard them as it goes.
  void repack(int index, const std::function<void(const Tensor&, bool)>& pack, Recovery recovery);

 private:
  struct Entry {
    DType dtype;
    int64_t size;
    Tensor plain;
    bool is_pinned = false;
    Recovery recovery;

    Tensor elements() const;
  };

  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
  std::map<std::tuple<const std::byte*, DType, int64_t>, int> numbers_;
  bool is_sealed_ = false;
};

/// Leaves all but the smallest constants with their types alone. Calls `taken(node, value)` for each.
void strip_constants(Graph& graph, const std::function<void(NodeId, const Tensor&)>& taken = {});

}  // namespace kiln::engine
