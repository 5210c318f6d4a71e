#include "autodiff/backward.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace kiln {
namespace {

bool passes_gradient(const Node& node, size_t operand) {
  if (!is_floating(node.type.dtype) || node.op == Op::Detach) return false;
  if (node.op == Op::Overwrite) return operand == 0;
  if (node.op == Op::CustomGradient) return operand < node.attributes.subgraph("backward")->outputs.size();
  return node.op != Op::Normalize || (operand != 1 && operand != 2);
}

}  // namespace

class Differentiator {
 public:
  Differentiator(Value loss, std::span<const Value> parameters)
      : graph_(loss.graph()), loss_(loss), depends_(loss.id() + 1), waiting_(loss.id() + 1), sums_(loss.id() + 1) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].id() > loss.id()) continue;
      places_[parameters[i].id()] = i;
      depends_[parameters[i].id()] = true;
    }
    for (NodeId id = 0; id <= loss.id(); ++id) each_active_operand(id, [&](NodeId) { depends_[id] = true; });
    if (!depends_[loss.id()]) refuse_constant_loss();
    waiting_[loss.id()] = 1;
    for (NodeId id = loss.id(); id >= 0; --id) {
      if (waiting_[id] > 0) each_active_operand(id, [&](NodeId operand) { ++waiting_[operand]; });
    }
  }

  void run(const GradientSink& sink) {
    sums_[loss_.id()].whole = full_like(loss_, 1);
    if (places_.contains(loss_.id())) return sink(places_.at(loss_.id()), total_of(loss_.id()).value());
    for (NodeId id = loss_.id(); id >= 0; --id) {
      if (places_.contains(id) || (!sums_[id].whole && sums_[id].slices.empty())) continue;
      const Node& node = graph_[id];
      graph_.origin = node.origin;
      const GradientRule rule = gradient_rule(node.op);
      require<UnsupportedError>(rule != nullptr, "The operator {} has no gradient, {}", node.op, *node.origin);
      rule({*this, {graph_, id}, total_of(id).value()});
      each_active_operand(id, [&](NodeId operand) {
        if (--waiting_[operand] > 0 || !places_.contains(operand)) return;
        if (const std::optional<Value> total = total_of(operand)) sink(places_.at(operand), *total);
      });
    }
  }

  bool needs(Value target) const { return depends_[target.id()]; }

  void add(Value target, Value gradient) {
    if (!depends_[target.id()]) return;
    gradient = cast(gradient, target.dtype());
    if (gradient.rank() < target.rank()) gradient = broadcast(gradient, target.shape());
    std::optional<Value>& whole = sums_[target.id()].whole;
    gradient = sum_to(gradient, target.shape());
    whole = whole ? gradient + *whole : gradient;
  }

  void add_to_slice(Value slice, Value gradient) { sums_[slice.operand(0).id()].slices.push_back({slice, gradient}); }

 private:
  struct Piece {
    Value slice;
    Value gradient;

    int64_t axis() const { return slice.attributes().integer("axis"); }
    int64_t step() const { return slice.attributes().integer("step"); }
    const Dim& start() const { return slice.attributes().dim("start"); }
  };

  struct Sum {
    std::optional<Value> whole;
    std::vector<Piece> slices;
  };

  template <class Visitor>
  void each_active_operand(NodeId id, Visitor visit) const {
    const Node& node = graph_[id];
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (depends_[node.operands[i]] && passes_gradient(node, i)) visit(node.operands[i]);
    }
  }

  // Slices that tile their tensor, as a split's do, are joined instead of each being padded with zeros.
  static std::optional<Value> joined(Value whole, std::vector<Piece> pieces) {
    std::ranges::sort(pieces, {}, [](const Piece& piece) { return piece.start().bounds().max; });
    std::vector<Value> parts;
    Dim end = 0;
    for (const Piece& piece : pieces) {
      if (piece.axis() != pieces[0].axis() || piece.step() != 1 || piece.start() != end) return std::nullopt;
      end = end + piece.slice.size(piece.axis());
      parts.push_back(piece.gradient);
    }
    return end == whole.size(pieces[0].axis()) ? std::optional(concat(parts, pieces[0].axis())) : std::nullopt;
  }

  std::optional<Value> total_of(NodeId id) {
    const Value target(graph_, id);
    const std::vector<Piece> pieces = std::exchange(sums_[id].slices, {});
    if (const std::optional<Value> tiled = pieces.empty() ? std::nullopt : joined(target, pieces)) {
      add(target, *tiled);
      return sums_[id].whole;
    }
    std::optional<Value>& total = sums_[id].whole;
    for (const Piece& piece : pieces) {
      const Value part =
          total ? graph_.add(Op::Slice, {*total}, piece.slice.attributes()) + piece.gradient : piece.gradient;
      total = update_slice(total ? *total : full_like(target, 0), part, piece.axis(), piece.start(), piece.step());
    }
    return total;
  }

  // Names the operator nearest the loss that a parameter reaches but no gradient passes.
  [[noreturn]] void refuse_constant_loss() const {
    std::vector<bool> feeds_loss(depends_.size());
    feeds_loss.back() = true;
    for (NodeId id = loss_.id(); id >= 0; --id) {
      if (!feeds_loss[id]) continue;
      for (NodeId operand : graph_[id].operands) {
        feeds_loss[operand] = true;
        require<UnsupportedError>(
            !depends_[operand],
            "The loss has no gradient: it reaches the parameters only through {}, which has none, {}", graph_[id].op,
            *graph_[id].origin);
      }
    }
    throw UnsupportedError("The loss has no gradient: it does not depend on any parameter that is being trained.");
  }

  Graph& graph_;
  Value loss_;
  std::unordered_map<NodeId, size_t> places_;
  std::vector<bool> depends_;
  /// For each node, the uses whose gradient has yet to come back.
  std::vector<int> waiting_;
  std::vector<Sum> sums_;
};

bool Backward::needs(size_t index) const { return driver_.needs(input(index)); }

void Backward::contribute(size_t index, Value gradient) const { driver_.add(input(index), gradient); }

void Backward::contribute_to_slice() const { driver_.add_to_slice(result_, incoming_); }

GradientRule gradient_rule(Op op) {
  for (const auto family : {pointwise_gradient, structure_gradient, layer_gradient, data_gradient}) {
    if (const GradientRule rule = family(op)) return rule;
  }
  return nullptr;
}

void differentiate(Value loss, std::span<const Value> parameters, const GradientSink& sink) {
  Differentiator(loss, parameters).run(sink);
}

}  // namespace kiln
