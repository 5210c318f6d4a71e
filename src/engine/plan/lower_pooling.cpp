#include <algorithm>
#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// Vectors run along the rows of each channel, where those lie ready and fill them better than the channels would.
bool pools_planes(Lowering& lowering, const Node& node) {
  constexpr double kMinChannels = 8;
  constexpr double kMinWidth = 24;
  const View x = lowering.view(node.operands[0]);
  if (x.dtype != DType::Float32 || node.op == Op::MaxPoolIndex || x.shape[1] == 1) return true;
  const double width = std::min(node.type.shape.back().bounds().max,
                                lowering.graph()[node.operands.back()].type.shape.back().bounds().max);
  return is_dense(x, row_major(node.type.rank())) && (x.shape[1].bounds().max < kMinChannels || width >= kMinWidth);
}

void lower_pool(Lowering& lowering, NodeId id, const Node& node) {
  const bool is_planar = pools_planes(lowering, node);
  const Sizes order = is_planar ? row_major(node.type.rank()) : channels_last(node.type.rank());
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands) reads.push_back(lowering.dense(operand, order));
  lowering.emit(id, reads, {lowering.allocate(node.type, order)},
                OperatorStep{node.op, node.attributes.with("planar", flag(is_planar))});
}

}  // namespace

bool lower_pooling(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (!lowering.support().has_kernel(OperatorStep{node.op, node.attributes}, node.type.dtype)) return false;
  switch (node.op) {
    case Op::MaxPool:
    case Op::MaxPoolIndex:
    case Op::MaxPoolGrad:
    case Op::AvgPool:
    case Op::AvgPoolGrad: lower_pool(lowering, id, node); return true;
    default: return false;
  }
}

}  // namespace kiln::engine
