#include "api/frozen_weights.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/layer_weights.h"
#include "passes/passes.h"
#include "passes/quantize.h"

namespace kiln::detail {
namespace {

constexpr int64_t kLeastLentBytes = 4096;

// The quantiser takes float32 layers. `widen_halves` would make them, but it also drops gradient markers.
std::optional<Value> widen_layer(const Rewriting& at) {
  if ((at.node.op != Op::MatMul && at.node.op != Op::Take) || !is_half(at.node.type.dtype)) return std::nullopt;
  const Value weights = at.operands[at.node.op == Op::Take ? 0 : 1];
  const Value stored = weights.op() == Op::Permute ? weights.operand(0) : weights;
  if (stored.op() != Op::Constant || stored.rank() != 2) return std::nullopt;
  Value wide = dequantize(stored, format_of(stored.dtype()));
  if (weights.op() == Op::Permute) wide = at.graph.add(Op::Permute, {wide}, weights.attributes());
  const auto operands =
      at.node.op == Op::Take ? std::array{wide, at.operands[1]} : std::array{widened(at.operands[0]), wide};
  return cast(at.graph.add(at.node.op, std::span(operands), at.node.attributes), at.node.type.dtype);
}

// A gradient is of the function that the forward pass computes, so the activations of a step stay floats.
std::optional<Value> multiply_in_floats(const Rewriting& at) {
  if (!info(products_in(at.node.attributes)).is_integer()) return std::nullopt;
  return at.graph.add(at.node.op, at.operands, with_products(at.node.attributes, Format::Float32));
}

template <class Change>
void change_each_tensor(Module& module, const Change& change) {
  for (auto& [name, entry] : module.state) entry.value = change(entry.value);
  for (Method& method : module.methods) {
    for (NodeId id = 0; id < method.graph.size(); ++id) {
      if (method.graph[id].op != Op::Constant) continue;
      const Tensor value = method.graph[id].attributes.tensor("value");
      if (value.byte_size() >= kLeastLentBytes) method.graph.replace_constant(id, change(value));
    }
  }
}

}  // namespace

int64_t narrow_frozen_weights(Module& module, Format format, const ThreadPool& pool) {
  std::set<std::string> variables;
  for (const auto& [name, entry] : module.state) {
    if (!entry.is_parameter || entry.requires_grad) variables.insert(name);
  }
  Module frozen = freeze(module, variables);
  std::map<const std::byte*, std::string> others;
  for (const auto& [name, entry] : module.state) {
    if (!frozen.state.contains(name) && entry.value.size() > 0) others[entry.value.bytes()] = name;
  }
  for (Method& method : frozen.methods) {
    method.graph = remove_dead_nodes(rewrite(method.graph, widen_layer));
    for (const Node& node : method.graph.nodes()) {
      const std::optional<LayerWeights> weights = layer_weights_of(method.graph, node);
      const auto found = weights ? others.find(weights->stored.bytes()) : others.end();
      if (found == others.end()) continue;
      module.state.at(found->second).value = Tensor::empty(DType::UInt8, {0});
      others.erase(found);
    }
  }
  const int64_t changed = quantize(frozen, format, {}, pool);

  // The other frozen parameters, such as norms and biases, are state again.
  for (Method& method : frozen.methods) {
    method.graph = rewrite(method.graph, [&](const Rewriting& at) -> std::optional<Value> {
      const auto found =
          at.node.op == Op::Constant ? others.find(at.node.attributes.tensor("value").bytes()) : others.end();
      return found == others.end() ? std::nullopt : std::optional(at.graph.read_state(found->second, at.node.type));
    });
    if (method.name == "step" || method.name == "evaluate") method.graph = rewrite(method.graph, multiply_in_floats);
  }
  module.methods = std::move(frozen.methods);
  return changed;
}

LentWeights::LentWeights(Module& own, const Module& borrower) {
  std::map<std::tuple<const std::byte*, DType, int64_t>, std::pair<size_t, NodeId>> constants;
  for (size_t method = 0; method < borrower.methods.size(); ++method) {
    const Graph& graph = borrower.methods[method].graph;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (graph[id].op != Op::Constant) continue;
      const Tensor& value = graph[id].attributes.tensor("value");
      if (value.byte_size() >= kLeastLentBytes) constants[{value.bytes(), value.dtype(), value.size()}] = {method, id};
    }
  }
  change_each_tensor(own, [&](const Tensor& value) {
    const auto found = constants.find({value.bytes(), value.dtype(), value.size()});
    places_.push_back(found == constants.end() ? std::nullopt : std::optional(found->second));
    return places_.back() ? Tensor(value.dtype(), value.shape(), nullptr) : value;
  });
}

void LentWeights::restore(Module& own, const engine::Engine& engine) const {
  if (std::ranges::none_of(places_, [](const auto& place) { return place.has_value(); })) return;
  const Module recovered = engine.module();
  auto next = places_.begin();
  change_each_tensor(own, [&](const Tensor& value) {
    const auto& place = *next++;
    if (!place) return value;
    return recovered.methods[place->first].graph[place->second].attributes.tensor("value").reshaped(value.shape());
  });
}

}  // namespace kiln::detail
