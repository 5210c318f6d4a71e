#pragma once

#include <formats/executorch/xnnpack_generated.h>

#include "formats/executorch/xnnpack.h"

namespace kiln::xnn {

/// What one of the file's data types says of a value.
struct ElementRow {
  wire::Element element;
  DType dtype;
  std::optional<Quantization::Scheme> scheme;
  bool is_packed = false;
};

constexpr ElementRow kElements[] = {
    {wire::Element::Float32, DType::Float32},
    {wire::Element::Float16, DType::Float16},
    {wire::Element::BFloat16, DType::BFloat16},
    {wire::Element::Int32, DType::Int32},
    {wire::Element::TensorInt8, DType::Int8, Quantization::Scheme::PerTensor},
    {wire::Element::TensorUInt8, DType::UInt8, Quantization::Scheme::PerTensor},
    {wire::Element::TensorInt32, DType::Int32, Quantization::Scheme::PerTensor},
    {wire::Element::ChannelInt8, DType::Int8, Quantization::Scheme::PerChannel},
    {wire::Element::ChannelInt32, DType::Int32, Quantization::Scheme::PerChannel},
    {wire::Element::ChannelInt4, DType::UInt8, Quantization::Scheme::PerChannel, true},
    {wire::Element::GroupInt4, DType::UInt8, Quantization::Scheme::PerGroup, true},
    {wire::Element::DynamicInt8, DType::Int8, Quantization::Scheme::Dynamic},
};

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
