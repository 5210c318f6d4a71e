#pragma once

#include <functional>

#include "ir/builder.h"

namespace kiln {

class Differentiator;

/// What a gradient rule sees of one node. The driver sums over broadcast axes and repeated uses, and drops what
/// nobody needs.
class Backward {
 public:
  Backward(Differentiator& driver, Value result, Value incoming)
      : driver_(driver), result_(result), incoming_(incoming) {}

  Graph& graph() const { return result_.graph(); }
  Value result() const { return result_; }
  /// The loss's gradient with respect to the result.
  Value incoming() const { return incoming_; }
  Value input(size_t index) const { return result_.operand(index); }
  size_t input_count() const { return result_.node().operands.size(); }
  const Attributes& attributes() const { return result_.attributes(); }
  int64_t axis() const { return attributes().integer("axis"); }

  /// Whether the input depends on a parameter. Only a rule that cannot leave dead code to be dropped need ask.
  bool needs(size_t index) const;
  void contribute(size_t index, Value gradient) const;
  /// Passes the incoming gradient to the slice of the first input that this node reads.
  void contribute_to_slice() const;

 private:
  Differentiator& driver_;
  Value result_;
  Value incoming_;
};

using GradientRule = void (*)(const Backward&);

void loop_rule(const Backward& back);

// Null where there is none.
GradientRule pointwise_gradient(Op op);
GradientRule structure_gradient(Op op);
GradientRule layer_gradient(Op op);
GradientRule data_gradient(Op op);
GradientRule gradient_rule(Op op);
inline bool has_gradient_rule(const Node& node) { return gradient_rule(node.op) != nullptr; }

/// Is given a parameter's place in the list and its gradient, as soon as that is complete.
using GradientSink = std::function<void(size_t index, Value gradient)>;

/// Appends to the graph the gradients of a one-element `loss`. A parameter that the loss does not reach gets none.
/// Composites with no rule must have been expanded. Throws UnsupportedError if no parameter gets a gradient.
void differentiate(Value loss, std::span<const Value> parameters, const GradientSink& sink);

}  // namespace kiln
