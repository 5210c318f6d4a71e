#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"

namespace kiln {

/// Gathers all that a target cannot express, so that one error lists it.
class Refusals {
 public:
  explicit Refusals(std::string target) : target_(std::move(target)) {}

  void add(const Node& node, std::string_view reason);
  /// Throws UnsupportedError if anything was added.
  void throw_if_any() const;

 private:
  struct Refusal {
    std::string place_and_reason;
    std::vector<std::string> operators;
  };

  std::string target_;
  std::vector<Refusal> refusals_;
};

}  // namespace kiln
