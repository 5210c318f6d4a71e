#pragma once

#include "import/pt2/exported.h"

namespace kiln {

/// Turns the weights of several methods into one state, in which tied weights are a single entry.
class WeightTable {
 public:
  explicit WeightTable(State& state) : state_(state) {}

  /// `entry` describes the weight and has no value yet. Returns its name in the state.
  std::string add(const std::string& name, const ExportedWeight& weight, StateEntry entry);

  /// Throws UnsupportedError if the named state overlaps another without being the same.
  void require_own_memory(const std::string& name) const;

 private:
  State& state_;
  std::map<std::tuple<const std::byte*, DType, Sizes, Sizes>, std::string> names_;
};

}  // namespace kiln
