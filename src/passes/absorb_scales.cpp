#include <algorithm>
#include <cmath>
#include <unordered_map>
#include "core/elements.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/imported_quantization.h"
#include "passes/views.h"

namespace kiln {
namespace {

// Training leaves a BatchNorm after a division that all but cancels it, so a chain is judged as a whole.
class ScaleAbsorber {
 public:
  explicit ScaleAbsorber(const Graph& graph) : uses_(graph.use_counts()) {}

  std::optional<Value> operator()(const Rewriting& at) {
    if (!has_trait(at.node.op, Trait::Arithmetic) || at.node.type.dtype != DType::Float32) return std::nullopt;
    const bool commutes = at.node.op == Op::Add || at.node.op == Op::Mul;
    const size_t side = commutes && at.operands[0].op() == Op::Constant ? 1 : 0;
    std::optional<Chain> chain = chain_ending_in(at.node.operands[side], at.operands[side]);
    const Value other = at.operands[1 - side];
    if (!chain || other.op() != Op::Constant || at.operands[side].type() != at.node.type) return std::nullopt;
    const int axis = chain->layer.op() == Op::Conv ? 1 : chain->layer.rank() - 1;
    const int own_axis = axis - chain->layer.rank() + other.rank();
    const std::vector<double> numbers = elements_of<double>(other.attributes().tensor("value"));
    const size_t count = chain->factors.size();
    if (numbers.size() != 1 && (numbers.size() != count || own_axis < 0 || other.size(own_axis) != std::ssize(numbers)))
      return std::nullopt;
    for (size_t i = 0; i < count; ++i) {
      const double number = numbers[i % numbers.size()];
      if (at.node.op == Op::Add || at.node.op == Op::Sub) {
        chain->terms[i] += at.node.op == Op::Add ? number : -number;
      } else {
        for (double* each : {&chain->factors[i], &chain->terms[i]})
          *each *= at.node.op == Op::Mul ? number : 1 / number;
      }
    }
    chains_[at.id] = *chain;
    // Other runtimes take only positive scales.
    const bool is_positive = std::ranges::all_of(chain->factors, [](double x) { return x > 0 && std::isfinite(x); });
    const bool is_scaled = std::ranges::count(chain->factors, 1) < std::ssize(chain->factors);
    return is_positive && is_scaled ? std::optional(absorbed(*chain, axis)) : std::nullopt;
  }

 private:
  struct Chain {
    Value layer;
    std::vector<double> factors;
    std::vector<double> terms;
  };

  static int output_axis(Value layer) {
    return layer.op() == Op::MatMul && layer.operand(1).op() != Op::Permute ? 1 : 0;
  }

  std::optional<Chain> chain_ending_in(NodeId id, Value x) const {
    if (uses_[id] != 1) return std::nullopt;
    if (const auto found = chains_.find(id); found != chains_.end()) return found->second;
    const std::optional<Value> weights = integer_weights_of(x);
    if (!weights) return std::nullopt;
    const Dim outputs = weights->size(output_axis(x));
    if (weights->node().operands.size() > 1) {
      const Value scales = weights->operand(1);
      const bool is_by_channel =
          scales.rank() == 0 || (product(scales.shape()) == outputs && scales.size(output_axis(x)) == outputs);
      if (scales.op() != Op::Constant || !is_by_channel) return std::nullopt;
    }
    return Chain{x, std::vector<double>(outputs.constant(), 1), std::vector<double>(outputs.constant(), 0)};
  }

  static Value absorbed(const Chain& chain, int axis) {
    const Value layer = chain.layer;
    Graph& graph = layer.graph();
    const auto along = [&](const std::vector<double>& row, int at, int rank) {
      Sizes shape(rank, 1);
      shape[at] = std::ssize(row);
      return constant(graph, tensor_of(DType::Float32, shape, row));
    };
    const Value old = integer_weights_of(layer).value();
    const size_t operands = old.node().operands.size();
    std::vector<double> scales = chain.factors;
    const std::vector own = operands > 1 ? elements_of<double>(contents_of(old.operand(1))) : std::vector{1.0};
    for (size_t i = 0; i < scales.size(); ++i) scales[i] *= own[i % own.size()];
    graph.origin = layer.node().origin;
    Value weights =
        dequantize(old.operand(0), format_in(old.attributes()), along(scales, output_axis(layer), old.rank()),
                   operands > 2 ? std::optional(old.operand(2)) : std::nullopt);
    if (layer.operand(1).op() == Op::Permute) weights = transpose(weights);
    const Value result = graph.add(layer.op(), {layer.operand(0), weights}, layer.attributes());
    const bool has_bias = std::ranges::count(chain.terms, 0) < std::ssize(chain.terms);
    return has_bias ? result + along(chain.terms, axis, layer.rank()) : result;
  }

  std::vector<int> uses_;
  std::unordered_map<NodeId, Chain> chains_;
};

}  // namespace

Graph absorb_scales(const Graph& graph) { return remove_dead_nodes(rewrite(graph, ScaleAbsorber(graph))); }

}  // namespace kiln
