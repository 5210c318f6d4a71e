// Resizing, padding from the edges, sampling, windows and sparse products.
#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

bool has_channels_last(const View& x) { return x.shape.size() > 2 && x.shape[1] != 1 && x.strides[1] == 1; }

Sizes image_order(int rank, bool is_channels_last) { return is_channels_last ? channels_last(rank) : row_major(rank); }

void lower_filter(Lowering& lowering, NodeId id, const Node& node) {
  const Sizes order = image_order(node.type.rank(), has_channels_last(lowering.view(node.operands[0])));
  lowering.emit(id, {lowering.dense(node.operands[0], order)}, {lowering.allocate(node.type, order)},
                OperatorStep{node.op, node.attributes.with("order", order)});
}

// Enough channels make vectors, which pays for moving them last unless the points are few.
void lower_samples(Lowering& lowering, NodeId id, const Node& node) {
  constexpr double kWideChannels = 8;
  constexpr double kMostPixelsPerPoint = 16;
  const View first = lowering.view(node.operands[0]);
  const Shape& image = node.op == Op::Sample ? first.shape : node.type.shape;
  const Dim pixels = product(image.without_first(2));
  const Dim& points = lowering.graph()[node.operands[1]].type.shape[1];
  const bool is_sparse = pixels.bounds().min > kMostPixelsPerPoint * points.bounds().max;
  const bool is_last = has_channels_last(first) || (image[1].bounds().max >= kWideChannels && !is_sparse);
  lowering.emit(id,
                {lowering.dense(node.operands[0], image_order(static_cast<int>(first.shape.size()), is_last)),
                 lowering.dense(node.operands[1], {0, 1, 2})},
                {lowering.allocate(node.type, image_order(node.type.rank(), is_last))},
                OperatorStep{node.op, node.attributes.with("channels_last", flag(is_last))});
}

// Windows are only strides, which may overlap.
void lower_unfold(Lowering& lowering, NodeId id, const Node& node) {
  View windows = lowering.view(node.operands[0]);
  const size_t rank = node.attributes.dims("kernel").size();
  const Shape strides = windows.strides.without_first(windows.strides.size() - rank);
  windows.shape = node.type.shape;
  windows.strides = windows.strides.without_last(rank);
  for (const char* step : {"dilation", "stride"}) {
    for (size_t axis = 0; axis < rank; ++axis)
      windows.strides.push_back(strides[axis] * node.attributes.dims(step)[axis]);
  }
  lowering.define(id, windows);
}

void lower_sparse_product(Lowering& lowering, NodeId id, const Node& node) {
  std::vector reads{lowering.contiguous_along(node.operands[0], 1)};
  for (size_t i = 1; i < node.operands.size(); ++i)
    reads.push_back(lowering.dense(node.operands[i], row_major(lowering.graph()[node.operands[i]].type.rank())));
  lowering.emit(id, reads, {lowering.allocate(node.type, {0, 1})}, OperatorStep{node.op, node.attributes});
}

}  // namespace

bool lower_resampling(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const OperatorStep work{node.op, node.attributes};
  if (!lowering.support().has_kernel(work, node.type.dtype)) return false;
  switch (node.op) {
    case Op::Resize:
    case Op::ResizeGrad:
    case Op::EdgePad:
    case Op::EdgePadGrad: lower_filter(lowering, id, node); return true;
    case Op::Sample:
    case Op::SampleGrad: lower_samples(lowering, id, node); return true;
    case Op::Unfold: lower_unfold(lowering, id, node); return true;
    case Op::Fold:
      lowering.emit(id, {lowering.view(node.operands[0])}, {lowering.allocate(node.type, row_major(node.type.rank()))},
                    work);
      return true;
    case Op::SparseMatMul: lower_sparse_product(lowering, id, node); return true;
    default: return false;
  }
}

}  // namespace kiln::engine
