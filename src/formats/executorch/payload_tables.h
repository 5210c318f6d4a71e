#pragma once

#include "formats/executorch/xnnpack.h"

namespace kiln::xnn {

/// The tables of xnnpack.fbs that hold a node.
enum class Table : uint8_t {
  Unary,
  Binary,
  Scaled,
  Linear,
  Rearranging,
  Resizing,
  Padding,
  Slicing,
  Joining,
  Convolving,
  Pooling,
  Choosing,
};

constexpr Table table_of(Kind kind) {
  using enum Kind;
  switch (kind) {
    case Add:
    case Subtract:
    case Multiply:
    case Divide:
    case Minimum:
    case Maximum:
    case Prelu:
    case BatchMatMul: return Table::Binary;
    case LeakyRelu:
    case Elu: return Table::Scaled;
    case FullyConnected: return Table::Linear;
    case Transpose:
    case Reshape: return Table::Rearranging;
    case Bilinear: return Table::Resizing;
    case Pad: return Table::Padding;
    case Slice: return Table::Slicing;
    case Concat2:
    case Concat3:
    case Concat4:
    case Concat5: return Table::Joining;
    case Convolution:
    case Depthwise:
    case Deconvolution: return Table::Convolving;
    case AveragePool:
    case MaxPool: return Table::Pooling;
    case ArgMaxPool: return Table::Choosing;
    default: return Table::Unary;
  }
}

}  // namespace kiln::xnn
