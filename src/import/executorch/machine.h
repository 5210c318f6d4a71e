#pragma once

#include <map>

#include "formats/executorch/program.h"
#include "ir/builder.h"
#include "ir/module.h"

namespace kiln::pte {

/// What a method's values hold at some point of its run, as nodes of a graph. Tensors that share a place in the
/// memory plan are views of one another, so it goes by places where it can.
class Machine {
 public:
  /// What all the paths through a method have in common.
  struct Frame {
    const Method& method;
    Graph& graph;
    State& state;
    /// The state that it has met: its name, and its value as the call starts.
    std::map<Place, std::pair<std::string, kiln::Value>> held;
    /// The arena, start and end of everything written so far.
    std::vector<std::array<int64_t, 3>> written;
  };

  explicit Machine(Frame& frame);

  const Method& method() const { return frame_->method; }
  Graph& graph() const { return frame_->graph; }
  /// Throws FileError if it is something else, and UnsupportedError if Kiln cannot compute with it.
  const TensorValue& tensor(int id) const;
  bool is_tensor(int id) const { return std::holds_alternative<TensorValue>(method().values[id]); }

  kiln::Value read(int id);
  void write(int id, kiln::Value value);
  /// The same two with the axes as they lie in memory.
  kiln::Value read_stored(int id) { return permute(read(id), tensor(id).order); }
  void write_stored(int id, kiln::Value value) { write(id, permute(value, inverse_order(tensor(id).order))); }
  /// From now on the tensor shows `value`, and not its own memory.
  void bind(int id, kiln::Value value) { bound_.insert_or_assign(id, value); }
  /// Reading it is refused until it is written.
  void spoil(int id);

  Dim number(int id) const;
  bool is_computed(int id) const { return numbers_.contains(id); }
  void set_number(int id, const Dim& value) { numbers_.insert_or_assign(id, value); }

  /// Takes the other's contents on the calls where `taken` holds.
  void join(const Machine& other, kiln::Value taken);
  void record_state_writes();

 private:
  struct Region {
    int64_t bytes;
    kiln::Value stored;
  };

  void hold_state(const TensorValue& tensor);
  kiln::Value stored_at(const TensorValue& tensor, const Shape& shape);
  void store(const TensorValue& tensor, std::optional<kiln::Value> stored);

  Frame* frame_;
  std::map<Place, Region> memory_;
  std::map<int, kiln::Value> bound_;
  /// Empty where two paths disagree.
  std::map<int, std::optional<Dim>> numbers_;
};

}  // namespace kiln::pte
