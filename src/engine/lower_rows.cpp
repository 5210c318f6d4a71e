// Operators that work on whole rows or windows: softmax, layer normalisation, attention and pooling.
#include "engine/lowering.h"
#include "ir/builder.h"
#include "ir/windows.h"
#include "kernels/attention.h"
#include "kernels/pooling.h"

namespace kiln::engine {
namespace {

// A launch that calls `some(micro, frame, offset, rows, length)` over the rows of a dense array.
template <class Some>
Launch launch_rows(std::string kernel, const Site& site, size_t axis, double flops_per_element, Some some) {
  const int64_t length = site[0].shape[axis];
  const int64_t rows = site[0].size() / length;
  const double flops = flops_per_element * static_cast<double>(site[0].size());
  const auto run = [=, machine = site.machine()](const Frame& frame) {
    machine.split(rows, flops / machine.micro->lanes + 50.0 * static_cast<double>(rows),
                  [&](Range range, int) { some(*machine.micro, frame, range.begin * length, range.size(), length); });
  };
  return {std::move(kernel), run, 0, flops};
}

Sizes order_for_rows(Lowering& lowering, NodeId x, int64_t axis) {
  return with_innermost(lowering.order_of(lowering.contiguous_along(x, axis)), axis);
}

void lower_softmax(Lowering& lowering, NodeId id, const Node& node) {
  using kernels::SoftmaxKind;
  const int64_t axis = node.attributes.integer("axis");
  const Sizes order = order_for_rows(lowering, node.operands[0], axis);
  SoftmaxKind kind = node.attributes.flag("safe") ? SoftmaxKind::Safe : SoftmaxKind::Plain;
  if (node.op == Op::LogSoftmax) kind = SoftmaxKind::Log;
  const auto some = [kind](const kernels::Microkernels& micro, const Frame& frame, int64_t offset, int64_t rows,
                           int64_t length) {
    for (; rows > 0; --rows, offset += length)
      micro.softmax_row({frame.at(0) + offset, frame.at(1) + offset, length, kind});
  };
  lowering.emit(id, {lowering.dense(node.operands[0], order)}, {lowering.allocate(node.type, order)},
                [=](const Site& site) { return launch_rows("softmax_rows", site, axis, 16, some); }, {0});
}

void lower_layer_norm(Lowering& lowering, NodeId id, const Node& node) {
  const int axis = node.type.rank() - 1;
  const Sizes order = order_for_rows(lowering, node.operands[0], axis);
  const auto some = [epsilon = static_cast<float>(node.attributes.real("epsilon"))](const kernels::Microkernels& micro,
                                                                                    const Frame& frame, int64_t offset,
                                                                                    int64_t rows, int64_t length) {
    micro.layer_norm_rows(
        {frame.at(0) + offset, frame.at(1), frame.at(2), frame.at(3) + offset, rows, length, epsilon});
  };
  lowering.emit(id,
                {lowering.dense(node.operands[0], order), lowering.dense(node.operands[1], {0}),
                 lowering.dense(node.operands[2], {0})},
                {lowering.allocate(node.type, order)},
                [=](const Site& site) { return launch_rows("layer_norm_rows", site, axis, 8, some); }, {0});
}

void lower_layer_norm_gradient(Lowering& lowering, NodeId id, const Node& node) {
  const int axis = node.type.rank() - 1;
  const Sizes order = order_for_rows(lowering, node.operands[0], axis);
  const auto some = [epsilon = static_cast<float>(node.attributes.real("epsilon"))](const kernels::Microkernels& micro,
                                                                                    const Frame& frame, int64_t offset,
                                                                                    int64_t rows, int64_t length) {
    for (; rows > 0; --rows, offset += length)
      micro.layer_norm_gradient_row(
          {frame.at(0) + offset, frame.at(1), frame.at(2) + offset, frame.at(3) + offset, length, epsilon});
  };
  lowering.emit(id,
                {lowering.dense(node.operands[0], order), lowering.dense(node.operands[1], {0}),
                 lowering.dense(node.operands[2], order)},
                {lowering.allocate(node.type, order)},
                [=](const Site& site) { return launch_rows("layer_norm_gradient_rows", site, axis, 14, some); },
                {0, 2});
}

kernels::MatrixStack stack_of(const Array& array) {
  return {{array.strides.begin(), array.strides.end() - 2}, *(array.strides.end() - 2), array.strides.back()};
}

kernels::AttentionShape attention_shape(const Node& node, const Site& site, bool masked) {
  const Sizes& query = site[0].shape;
  return {.batch = {query.begin(), query.end() - 2},
          .queries = *(query.end() - 2),
          .keys = *(site[1].shape.end() - 2),
          .depth = query.back(),
          .value_depth = site[2].shape.back(),
          .scale = static_cast<float>(node.attributes.real("scale")),
          .causal = node.attributes.flag("causal"),
          .query = stack_of(site[0]),
          .key = stack_of(site[1]),
          .value = stack_of(site[2]),
          .mask = masked ? stack_of(site[3]) : kernels::MatrixStack(),
          .result = stack_of(site[masked ? 4 : 3]),
          .safe = !node.attributes.flag("unsafe")};
}

View mask_of(Lowering& lowering, const Node& node, NodeId mask) {
  Shape scores = lowering.graph()[node.operands[0]].type.shape;
  scores.back() = *(lowering.graph()[node.operands[1]].type.shape.end() - 2);
  View view = broadcasted(lowering.view(mask), scores);
  if (is_contiguous_along(view, scores.size() - 1)) return view;
  View copy = lowering.allocate({DType::Float32, scores}, axis_range(0, std::ssize(scores)));
  lowering.emit_copy(view, copy, mask);
  return copy;
}

void lower_attention(Lowering& lowering, NodeId id, const Node& node) {
  const bool masked = node.operands.size() == 4;
  std::vector reads{lowering.view(node.operands[0]), lowering.view(node.operands[1]), lowering.view(node.operands[2])};
  if (masked) reads.push_back(mask_of(lowering, node, node.operands[3]));
  // In the query's order the heads usually lie side by side, so that joining them again is free.
  const View result = lowering.allocate(node.type, with_innermost(lowering.order_of(reads[0]), node.type.rank() - 1));
  lowering.emit(id, reads, {result}, [node, masked](const Site& site) {
    const kernels::AttentionShape shape = attention_shape(node, site, masked);
    auto attention = std::make_shared<kernels::Attention>(shape, site.machine());
    const auto run = [attention, masked](const Frame& frame) {
      attention->run({frame.at(0), frame.at(1), frame.at(2), masked ? frame.at(3) : nullptr, frame.at(masked ? 4 : 3),
                      frame.scratch});
    };
    return Launch{
        "attention", run, attention->scratch_bytes(),
        2.0 * static_cast<double>(site[0].size() + site.arrays.back().size()) * static_cast<double>(shape.keys)};
  });
}

Launch bind_attention_gradient(const Node& node, bool masked, const Site& site) {
  const size_t incoming = masked ? 4 : 3;
  const kernels::AttentionShape shape = attention_shape(node, site, masked);
  auto attention = std::make_shared<kernels::AttentionGradient>(
      shape, std::array{stack_of(site[incoming + 1]), stack_of(site[incoming + 2]), stack_of(site[incoming + 3])},
      site.machine());
  const auto run = [attention, masked, incoming](const Frame& frame) {
    attention->run(
        {frame.at(0), frame.at(1), frame.at(2), masked ? frame.at(3) : nullptr, frame.at(incoming), frame.scratch},
        {frame.at(incoming + 1), frame.at(incoming + 2), frame.at(incoming + 3)});
  };
  return {"attention_gradient", run, attention->scratch_bytes(),
          static_cast<double>(6 * site[0].size() + 4 * site[incoming].size()) * static_cast<double>(shape.keys)};
}

// One step gives all three gradients, and so also settles the nodes for the other two, which follow this one.
void lower_attention_gradient(Lowering& lowering, NodeId id, const Node& node) {
  const Graph& graph = lowering.graph();
  const bool masked = node.operands.size() == 5;
  std::vector<View> reads;
  std::vector<View> writes;
  for (size_t of = 0; of < 3; ++of) {
    reads.push_back(lowering.view(node.operands[of]));
    writes.push_back(lowering.allocate(graph[node.operands[of]].type,
                                       with_innermost(lowering.order_of(reads[of]), node.type.rank() - 1)));
  }
  if (masked) reads.push_back(mask_of(lowering, node, node.operands[3]));
  reads.push_back(lowering.view(node.operands.back()));
  lowering.emit(id, reads, writes,
                [node, masked](const Site& site) { return bind_attention_gradient(node, masked, site); });
  const auto is_sibling = [&](const Node& other) {
    return other.op == node.op && other.operands == node.operands &&
           to_text(other.attributes.without("of")) == to_text(node.attributes.without("of"));
  };
  for (NodeId next = id; next < graph.size() && is_sibling(graph[next]); ++next)
    lowering.define(next, writes[graph[next].attributes.integer("of")]);
}

Launch bind_pool(const Node& node, const Site& site) {
  const bool backward = node.op == Op::MaxPoolGrad || node.op == Op::AvgPoolGrad;
  const Sizes& wide = (backward ? site.arrays.back() : site[0]).shape;
  const Sizes& narrow = site[site.arrays.size() - (backward ? 2 : 1)].shape;
  auto pooling = std::make_shared<kernels::Pooling>(wide, pool_spans(node.attributes.bound(site.symbols), wide, narrow),
                                                    site.machine());
  return {"pool_rows", [pooling, op = node.op](const Frame& frame) {
            switch (op) {
              case Op::MaxPool: return pooling->maximum(frame.at(0), frame.at(1));
              case Op::AvgPool: return pooling->average(frame.at(0), frame.at(1));
              case Op::MaxPoolGrad: return pooling->maximum_gradient(frame.at(0), frame.at(1), frame.at(2));
              default: return pooling->average_gradient(frame.at(0), frame.at(1));
            }
          }};
}

void lower_pool(Lowering& lowering, NodeId id, const Node& node) {
  const Sizes order = channels_last(node.type.rank());
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands) reads.push_back(lowering.dense(operand, order));
  lowering.emit(id, reads, {lowering.allocate(node.type, order)},
                [node](const Site& site) { return bind_pool(node, site); });
}

}  // namespace

bool lower_rows(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (node.type.dtype != DType::Float32) return false;
  switch (node.op) {
    case Op::Softmax:
    case Op::LogSoftmax: lower_softmax(lowering, id, node); return true;
    case Op::LayerNorm: lower_layer_norm(lowering, id, node); return true;
    case Op::Attention: lower_attention(lowering, id, node); return true;
    case Op::LayerNormGrad: lower_layer_norm_gradient(lowering, id, node); return true;
    case Op::AttentionGrad: lower_attention_gradient(lowering, id, node); return true;
    case Op::MaxPoolGrad:
    case Op::AvgPoolGrad:
    case Op::MaxPool:
    case Op::AvgPool: lower_pool(lowering, id, node); return true;
    default: return false;
  }
}

}  // namespace kiln::engine
