// Operators that work on whole rows or windows: softmax, layer normalisation, attention and pooling.
#include "engine/lowering.h"
#include "ir/builder.h"
#include "ir/windows.h"
#include "kernels/attention.h"
#include "kernels/pooling.h"

namespace kiln::engine {
namespace {

// A launch that calls `row(frame, offset, length)` for each row of a dense array.
template <class Row>
Launch launch_rows(std::string kernel, const Site& site, size_t axis, double flops_per_element, Row row) {
  const int64_t length = site[0].shape[axis];
  const int64_t rows = site[0].size() / length;
  const double flops = flops_per_element * static_cast<double>(site[0].size());
  const auto run = [=, machine = site.machine()](const Frame& frame) {
    machine.split(rows, flops / machine.micro->lanes + 50.0 * static_cast<double>(rows), [&](Range range, int) {
      for (int64_t index = range.begin; index < range.end; ++index) row(*machine.micro, frame, index * length, length);
    });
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
  const auto row = [kind](const kernels::Microkernels& micro, const Frame& frame, int64_t offset, int64_t length) {
    micro.softmax_row({frame.at(0) + offset, frame.at(1) + offset, length, kind});
  };
  lowering.emit(id, {lowering.dense(node.operands[0], order)}, {lowering.allocate(node.type, order)},
                [=](const Site& site) { return launch_rows("softmax_rows", site, axis, 16, row); }, {0});
}

void lower_layer_norm(Lowering& lowering, NodeId id, const Node& node) {
  const int axis = node.type.rank() - 1;
  const Sizes order = order_for_rows(lowering, node.operands[0], axis);
  const auto row = [epsilon = static_cast<float>(node.attributes.real("epsilon"))](
                       const kernels::Microkernels& micro, const Frame& frame, int64_t offset, int64_t length) {
    micro.layer_norm_row({frame.at(0) + offset, frame.at(1), frame.at(2), frame.at(3) + offset, length, epsilon});
  };
  lowering.emit(id,
                {lowering.dense(node.operands[0], order), lowering.dense(node.operands[1], {0}),
                 lowering.dense(node.operands[2], {0})},
                {lowering.allocate(node.type, order)},
                [=](const Site& site) { return launch_rows("layer_norm_rows", site, axis, 8, row); }, {0});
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
          .result = stack_of(site.arrays.back())};
}

View mask_of(Lowering& lowering, const Node& node, NodeId mask) {
  Shape scores = lowering.graph()[node.operands[0]].type.shape;
  scores.back() = *(lowering.graph()[node.operands[1]].type.shape.end() - 2);
  const View view = broadcasted(lowering.view(mask), scores);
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

void lower_pool(Lowering& lowering, NodeId id, const Node& node) {
  const Sizes order = channels_last(node.type.rank());
  lowering.emit(id, {lowering.dense(node.operands[0], order)}, {lowering.allocate(node.type, order)},
                [node](const Site& site) {
                  auto pooling = std::make_shared<kernels::Pooling>(
                      site[0].shape, pool_spans(node.attributes.bound(site.symbols), site[0].shape, site[1].shape),
                      site.machine());
                  return Launch{"pool_rows", [pooling, op = node.op](const Frame& frame) {
                                  op == Op::MaxPool ? pooling->maximum(frame.at(0), frame.at(1))
                                                    : pooling->average(frame.at(0), frame.at(1));
                                }};
                });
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
    case Op::MaxPool:
    case Op::AvgPool: lower_pool(lowering, id, node); return true;
    default: return false;
  }
}

}  // namespace kiln::engine
