#include <formats/executorch/xnnpack_generated.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/format.h"
#include "core/integers.h"
#include "formats/executorch/layout.h"
#include "formats/executorch/payload_tables.h"
#include "formats/executorch/segments.h"

namespace kiln {

std::string xnn::to_text(Kind kind) { return xnn::wire::EnumNameOperation(static_cast<xnn::wire::Operation>(kind)); }

namespace pte {
namespace {

using flatbuffers::FlatBufferBuilder;
using flatbuffers::Offset;
using Scheme = xnn::Quantization::Scheme;

Offset<void> add_operation(FlatBufferBuilder& out, const xnn::Node& node) {
  using enum xnn::Table;
  const auto input = [&](size_t index) -> uint32_t {
    return index < node.inputs.size() ? node.inputs[index] : kNoValue;
  };
  const uint32_t x = input(0);
  const uint32_t y = node.outputs[0];
  const uint32_t flags = node.flags;
  const auto first = narrowed<uint32_t>(node.first);
  const auto sizes = narrowed<uint32_t>(node.sizes);
  const auto& [stride, dilation, before, after] = node.window;
  switch (table_of(node.kind)) {
    case Unary: return xnn::wire::CreateUnary(out, x, y, flags).Union();
    case Binary: return xnn::wire::CreateBinary(out, x, input(1), y, flags).Union();
    case Scaled: return xnn::wire::CreateScaled(out, node.factor, x, y, flags).Union();
    case Linear: return xnn::wire::CreateLinear(out, x, input(1), input(2), y, flags).Union();
    case Resizing: return xnn::wire::CreateResizing(out, sizes[0], sizes[1], x, y, flags).Union();
    case Padding: return xnn::wire::CreatePaddingDirect(out, &first, &sizes, node.factor, x, y, flags).Union();
    case Slicing: return xnn::wire::CreateSlicingDirect(out, first.size(), &first, &sizes, x, y, flags).Union();
    case Joining:
      return xnn::wire::CreateJoining(out, first[0], x, input(1), input(2), input(3), y, flags, input(4)).Union();
    case Rearranging: {
      const std::vector<uint32_t>& axes = node.kind == xnn::Kind::Transpose ? first : sizes;
      return xnn::wire::CreateRearrangingDirect(out, axes.size(), &axes, x, y, flags).Union();
    }
    case Convolving:
      return xnn::wire::CreateConvolving(out, before[0], after[1], after[0], before[1], sizes[0], sizes[1], stride[0],
                                         stride[1], dilation[0], dilation[1], node.group_inputs, node.group_outputs,
                                         node.groups, node.extra[0], node.extra[1], x, input(1), input(2), y, flags)
          .Union();
    case Pooling:
      return xnn::wire::CreatePooling(out, before[0], after[1], after[0], before[1], sizes[0], sizes[1], stride[0],
                                      stride[1], dilation[0], dilation[1], x, y, flags)
          .Union();
    case Choosing: break;
  }
  fail("Kiln does not write XNNPACK's {}.", node.kind);
}

// A layer's packed weights also hold the scales and zero points of all its tensors.
std::string scaling_of(const xnn::Graph& graph, const xnn::Node& node) {
  std::string text;
  for (const std::vector<int>* ids : {&node.inputs, &node.outputs}) {
    for (const int id : *ids) {
      const std::optional<xnn::Quantization>& quantization = graph.values[id].quantization;
      if (!quantization) continue;
      text += message(":{}{}", quantization->zero_point,
                      quantization->scales.defined() ? digest_of(quantization->scales) : "");
    }
  }
  return text;
}

// For each value, how the node that reads it would pack it.
std::vector<std::string> uses_of(const xnn::Graph& graph) {
  std::vector<std::string> uses(graph.values.size());
  for (const xnn::Node& node : graph.nodes) {
    for (int id : node.inputs) {
      if (!graph.values[id].constant.defined()) continue;
      uses[id] += message("{}{}{}:{}:{}:{}{}", node.kind, graph.values[id].dtype, graph.values[id].sizes, node.flags,
                          node.groups, node.window.stride, scaling_of(graph, node));
    }
  }
  return uses;
}

xnn::wire::Element element_of(const xnn::Value& value) {
  const std::optional<xnn::Quantization>& quantization = value.quantization;
  const auto* row = std::ranges::find_if(xnn::kElements, [&](const xnn::ElementRow& each) {
    return each.dtype == value.dtype &&
           (quantization ? each.scheme == quantization->scheme && each.is_packed == quantization->is_packed
                         : !each.scheme);
  });
  require(row != std::end(xnn::kElements), "XNNPACK has no such tensors of {}.", value.dtype);
  return row->element;
}

// `store` keeps a constant, and gives its number.
Offset<xnn::wire::Value> add_quantized(FlatBufferBuilder& out, Offset<xnn::wire::Tensor> tensor,
                                       const xnn::Value& value, const std::function<uint32_t(const Tensor&)>& store) {
  const auto& [scheme, scales, zero_point, axis, is_packed] = value.quantization.value();
  const auto with = [&]<class Table>(Offset<Table> scaling) {
    return xnn::wire::CreateValue(
        out, xnn::wire::Content::QuantizedTensor,
        xnn::wire::CreateQuantizedTensor(out, tensor, xnn::wire::ScalingTraits<Table>::enum_value, scaling.Union())
            .Union());
  };
  const std::vector<float> none;  // the runtime reads the list even where it is not used
  switch (scheme) {
    case Scheme::PerTensor: return with(xnn::wire::CreatePerTensor(out, scales.data<float>()[0], zero_point));
    case Scheme::PerChannel:
      return with(xnn::wire::CreatePerChannelDirect(out, &none, axis, store(scales), scales.size()));
    case Scheme::PerGroup:
      return with(xnn::wire::CreatePerGroupDirect(out, &none, 0, value.sizes[1] / scales.shape()[1], store(scales),
                                                  scales.size()));
    case Scheme::Dynamic: break;
  }
  return with(xnn::wire::CreateDynamic(out, axis));
}

std::vector<uint8_t> with_header(const FlatBufferBuilder& out) {
  constexpr int64_t kAlignment = 16;
  PayloadHeader header;
  header.graph_offset = round_up(sizeof(header), kAlignment);
  header.graph_bytes = out.GetSize();
  header.data_offset = round_up(header.graph_offset + header.graph_bytes, kAlignment);
  std::vector<uint8_t> bytes(header.data_offset);
  std::memcpy(bytes.data(), &header, sizeof(header));
  std::memcpy(bytes.data() + header.graph_offset, out.GetBufferPointer(), header.graph_bytes);
  return bytes;
}

}  // namespace

std::vector<uint8_t> encode_payload(const xnn::Graph& graph, const ConstantNamer& name) {
  FlatBufferBuilder out;
  const std::vector<std::string> uses = uses_of(graph);
  std::vector<Offset<xnn::wire::Value>> values;
  std::vector data{xnn::wire::CreateData(out)};
  const auto store = [&](const Tensor& constant, const std::string& use) -> uint32_t {
    data.push_back(xnn::wire::CreateDataDirect(out, UINT64_MAX, constant.byte_size(), name(constant, use).c_str()));
    return data.size() - 1;
  };
  std::vector<uint32_t> inputs;
  std::vector<uint32_t> outputs;
  for (const xnn::Value& value : graph.values) {
    const uint32_t id = values.size();
    if (value.argument) (value.is_output ? outputs : inputs).push_back(id);
    const auto sizes = narrowed<uint32_t>(value.sizes);
    const auto tensor = xnn::wire::CreateTensorDirect(
        out, element_of(value), sizes.size(), &sizes, value.constant.defined() ? store(value.constant, uses[id]) : 0,
        value.argument ? *value.argument : kNoValue, value.argument ? (value.is_output ? kOutputRole : kInputRole) : 0,
        id);
    values.push_back(value.quantization
                         ? add_quantized(out, tensor, value, [&](const Tensor& scales) { return store(scales, ""); })
                         : xnn::wire::CreateValue(out, xnn::wire::Content::Tensor, tensor.Union()));
  }
  std::vector<Offset<xnn::wire::Node>> nodes;
  for (const xnn::Node& node : graph.nodes) {
    const Offset<void> operation = add_operation(out, node);
    Offset<xnn::wire::Bounds> bounds;
    if (node.min != -INFINITY || node.max != INFINITY) bounds = xnn::wire::CreateBounds(out, node.min, node.max);
    nodes.push_back(
        xnn::wire::CreateNode(out, static_cast<xnn::wire::Operation>(node.kind), operation, nodes.size(), bounds));
  }
  xnn::wire::FinishGraphBuffer(
      out, xnn::wire::CreateGraphDirect(out, "0", &nodes, &values, inputs.size() + outputs.size(), &inputs, &outputs,
                                        &data));
  return with_header(out);
}

}  // namespace pte
}  // namespace kiln
