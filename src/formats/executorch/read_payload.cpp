#include <formats/executorch/xnnpack_generated.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "core/elements.h"
#include "core/format.h"
#include "core/integers.h"
#include "formats/executorch/layout.h"
#include "formats/executorch/payload_tables.h"

namespace kiln::pte {
namespace {

using Scheme = xnn::Quantization::Scheme;

Sizes axes_in(const flatbuffers::Vector<uint32_t>* vector) {
  require<FileError>(vector == nullptr || vector->size() <= xnn::kMaxRank, "an XNNPACK tensor has too many axes");
  return sizes_in(vector);
}

template <class Table>
void read_kernel(const Table& table, xnn::Node& node) {
  node.sizes = {table.kernel_rows(), table.kernel_columns()};
  node.window = {node.sizes, {1, 1}, {table.top(), table.left()}, {table.bottom(), table.right()}};
}

template <class Table>
void read_window(const Table& table, xnn::Node& node) {
  read_kernel(table, node);
  node.window.stride = {table.row_stride(), table.column_stride()};
  // An average's are not used, and are stored as zeros.
  if (node.kind != xnn::Kind::AveragePool) node.window.dilation = {table.row_dilation(), table.column_dilation()};
}

class PayloadReader {
 public:
  PayloadReader(const Bytes& payload, const std::function<Bytes(const std::string&)>& named) : named_(named) {
    PayloadHeader header;
    const auto magic = header.magic;
    std::memcpy(&header, part_of(payload, 0, sizeof(header)).bytes(), sizeof(header));
    require<UnsupportedError>(header.magic == magic, "an XNNPACK payload from before ExecuTorch 0.2");
    tables_ = part_of(payload, header.graph_offset, header.graph_bytes).clone();  // which aligns it
    data_ = part_of(payload, header.data_offset, header.data_bytes);
    require<FileError>(header.graph_bytes < FLATBUFFERS_MAX_BUFFER_SIZE, "an XNNPACK graph passes the limit of 2 GiB");
    flatbuffers::Verifier verifier(tables_.data<uint8_t>(), header.graph_bytes, 16, header.graph_bytes);
    require<FileError>(
        verifier.VerifyBuffer<xnn::wire::Graph>("XN01") || verifier.VerifyBuffer<xnn::wire::Graph>("XN00"),
        "an XNNPACK graph's tables do not fit together");
    root_ = xnn::wire::GetGraph(tables_.bytes());
  }

  xnn::Graph read() {
    require<FileError>(root_->values() != nullptr && root_->nodes() != nullptr, "an XNNPACK graph is empty");
    xnn::Graph graph;
    for (const xnn::wire::Value* stored : *root_->values()) {
      const xnn::wire::QuantizedTensor* quantized = stored->content_as_QuantizedTensor();
      const xnn::wire::Tensor* tensor = quantized != nullptr ? quantized->tensor() : stored->content_as_Tensor();
      require<FileError>(tensor != nullptr && indices_.emplace(tensor->id(), graph.values.size()).second,
                         "an XNNPACK value is empty or defined twice");
      graph.values.push_back(value(*tensor, quantized));
    }
    for (const xnn::wire::Node* stored : *root_->nodes()) graph.nodes.push_back(node(*stored));
    return graph;
  }

 private:
  Bytes data_at(uint32_t index) const {
    require<FileError>(root_->data() != nullptr && index < root_->data()->size(), "there is no constant {}", index);
    const xnn::wire::Data& data = *root_->data()->Get(index);
    const bool is_named = data.key() != nullptr && !data.key()->empty();
    return is_named ? named_(data.key()->str()) : part_of(data_, data.offset(), data.size());
  }

  template <class Table>
  Tensor scales_in(const Table& table, DType dtype, const Sizes& shape) const {
    const int64_t count = table.data() != 0 ? table.count() : (table.scales() != nullptr ? table.scales()->size() : 0);
    require<FileError>(count == element_count(shape), "an XNNPACK tensor has {} scales, but needs {}", count, shape);
    if (table.data() != 0) return tensor_in(data_at(table.data()), dtype, shape);
    return tensor_of(
        dtype, shape,
        count == 0 ? std::vector<float>() : std::vector<float>(table.scales()->begin(), table.scales()->end()));
  }

  xnn::Quantization quantization(const xnn::wire::QuantizedTensor& stored, const xnn::ElementRow& row,
                                 const Sizes& sizes) const {
    xnn::Quantization result{.scheme = row.scheme.value(), .is_packed = row.is_packed};
    const auto table = [](const auto* found) -> const auto& {
      require<FileError>(found != nullptr, "an XNNPACK tensor's scales do not suit its data type");
      return *found;
    };
    if (result.scheme == Scheme::Dynamic) {
      result.axis = table(stored.scaling_as_Dynamic()).axes();
      return result;
    }
    require<FileError>(!row.is_packed || sizes.size() == 2, "a 4-bit XNNPACK tensor is no matrix");
    if (result.scheme == Scheme::PerTensor) {
      const xnn::wire::PerTensor& scaling = table(stored.scaling_as_PerTensor());
      result.scales = tensor_of<float>(DType::Float32, {}, {scaling.scale()});
      result.zero_point = scaling.zero_point();
      const int64_t offset = result.zero_point + (row.dtype == DType::Int8 ? 128 : 0);
      require<FileError>(offset >= 0 && offset <= (row.dtype == DType::Int32 ? 0 : 255),
                         "an XNNPACK tensor of {} has the zero point {}", row.dtype, result.zero_point);
    } else if (result.scheme == Scheme::PerChannel) {
      const xnn::wire::PerChannel& scaling = table(stored.scaling_as_PerChannel());
      result.axis = scaling.axis();
      require<FileError>(result.axis >= 0 && result.axis < std::ssize(sizes), "an XNNPACK tensor has no axis {}",
                         result.axis);
      result.scales = scales_in(scaling, DType::Float32, {sizes[result.axis]});
    } else {
      const xnn::wire::PerGroup& scaling = table(stored.scaling_as_PerGroup());
      const int64_t size = scaling.group_size();
      require<FileError>(scaling.axis() == 0 && size > 0 && size % xnn::kGroupAlignment == 0 && sizes[1] % size == 0,
                         "an XNNPACK tensor of {} cannot have groups of {}", sizes, size);
      result.scales = scales_in(scaling, DType::BFloat16, {sizes[0], sizes[1] / size});
    }
    const auto is_valid = [](float scale) { return scale > 0 && std::isnormal(scale); };
    require<FileError>(std::ranges::all_of(elements_of<float>(result.scales), is_valid),
                       "an XNNPACK tensor has a scale that is not positive and finite");
    return result;
  }

  xnn::Value value(const xnn::wire::Tensor& tensor, const xnn::wire::QuantizedTensor* quantized) const {
    const auto* row = std::ranges::find(xnn::kElements, tensor.element(), &xnn::ElementRow::element);
    require<UnsupportedError>(row != std::end(xnn::kElements), "XNNPACK tensors of the data type {}",
                              static_cast<int>(tensor.element()));
    require<FileError>(row->scheme.has_value() == (quantized != nullptr),
                       "an XNNPACK tensor's scales do not suit its data type");
    xnn::Value value{.dtype = row->dtype, .sizes = axes_in(tensor.sizes())};
    if (quantized != nullptr) value.quantization = quantization(*quantized, *row, value.sizes);
    if ((tensor.role() & (kInputRole | kOutputRole)) != 0) {
      require<FileError>(tensor.argument() < xnn::kMaxArguments, "there is no argument {}", tensor.argument());
      value.argument = tensor.argument();
      value.is_output = (tensor.role() & kInputRole) == 0;
    }
    if (tensor.data() == 0) return value;
    value.constant = tensor_in(data_at(tensor.data()), value.dtype,
                               row->is_packed ? Sizes{value.sizes[0], divide_up(value.sizes[1], 2)} : value.sizes);
    return value;
  }

  int index_of(uint32_t id) const {
    const auto found = indices_.find(id);
    require<FileError>(found != indices_.end(), "there is no XNNPACK value {}", id);
    return found->second;
  }

  template <class Table>
  void connect(const Table& table, xnn::Node& node, std::initializer_list<uint32_t> inputs, size_t needed) const {
    for (uint32_t id : inputs) {
      if (node.inputs.size() >= needed && id == kNoValue) break;
      node.inputs.push_back(index_of(id));
    }
    node.outputs = {index_of(table.output())};
    node.flags = table.flags();
  }

  template <class Table>
  const Table& with_one_input(const xnn::wire::Node& stored, xnn::Node& node) const {
    const auto& table = *static_cast<const Table*>(stored.operation());
    connect(table, node, {table.input()}, 1);
    return table;
  }

  template <class Table>
  const Table& with_weights(const xnn::wire::Node& stored, xnn::Node& node) const {
    const auto& table = *static_cast<const Table*>(stored.operation());
    connect(table, node, {table.input(), table.weights(), table.bias()}, 2);
    return table;
  }

  void read_joining(const xnn::wire::Joining& table, xnn::Node& node) const {
    using enum xnn::Kind;
    const size_t count = node.kind == Concat5 ? 5 : 2 + static_cast<size_t>(node.kind) - static_cast<size_t>(Concat2);
    connect(table, node, {}, 0);
    for (uint32_t id : {table.first(), table.second(), table.third(), table.fourth(), table.fifth()}) {
      if (node.inputs.size() < count) node.inputs.push_back(index_of(id));
    }
    node.first = {table.axis()};
  }

  xnn::Node node(const xnn::wire::Node& stored) const {
    using enum xnn::Table;
    xnn::Node node{static_cast<xnn::Kind>(stored.operation_type())};
    require<FileError>(stored.operation() != nullptr && stored.operation_type() != xnn::wire::Operation::NONE,
                       "an XNNPACK node is empty");
    // The verifier has not looked into a table that the schema lacks.
    require<UnsupportedError>(!to_text(node.kind).empty(), "XNNPACK's node of the kind {}",
                              static_cast<int>(node.kind));
    if (const xnn::wire::Bounds* bounds = stored.bounds())
      std::tie(node.min, node.max) = std::pair(bounds->min(), bounds->max());
    switch (table_of(node.kind)) {
      case Unary: with_one_input<xnn::wire::Unary>(stored, node); break;
      case Scaled: node.factor = with_one_input<xnn::wire::Scaled>(stored, node).factor(); break;
      case Linear: with_weights<xnn::wire::Linear>(stored, node); break;
      case Joining: read_joining(*static_cast<const xnn::wire::Joining*>(stored.operation()), node); break;
      case Pooling: read_window(with_one_input<xnn::wire::Pooling>(stored, node), node); break;
      case Rearranging:
        (node.kind == xnn::Kind::Transpose ? node.first : node.sizes) =
            axes_in(with_one_input<xnn::wire::Rearranging>(stored, node).axes());
        break;
      case Binary: {
        const auto& table = *static_cast<const xnn::wire::Binary*>(stored.operation());
        connect(table, node, {table.first(), table.second()}, 2);
        break;
      }
      case Resizing: {
        const auto& table = with_one_input<xnn::wire::Resizing>(stored, node);
        node.sizes = {table.height(), table.width()};
        break;
      }
      case Padding: {
        const auto& table = with_one_input<xnn::wire::Padding>(stored, node);
        node.first = axes_in(table.before());
        node.sizes = axes_in(table.after());
        node.factor = table.value();
        break;
      }
      case Slicing: {
        const auto& table = with_one_input<xnn::wire::Slicing>(stored, node);
        node.first = axes_in(table.starts());
        node.sizes = axes_in(table.sizes());
        break;
      }
      case Convolving: {
        const auto& table = with_weights<xnn::wire::Convolving>(stored, node);
        read_window(table, node);
        node.groups = table.groups();
        node.group_inputs = table.group_inputs();
        node.group_outputs = table.group_outputs();
        node.extra = {table.extra_rows(), table.extra_columns()};
        break;
      }
      case Choosing: {
        const auto& table = with_one_input<xnn::wire::Choosing>(stored, node);
        read_kernel(table, node);
        node.outputs.push_back(index_of(table.positions()));
        break;
      }
    }
    return node;
  }

  const std::function<Bytes(const std::string&)>& named_;
  Bytes tables_;
  Bytes data_;
  const xnn::wire::Graph* root_ = nullptr;
  std::map<uint32_t, int> indices_;
};

}  // namespace

xnn::Graph decode_payload(const Bytes& payload, const std::function<Bytes(const std::string&)>& named) {
  return PayloadReader(payload, named).read();
}

}  // namespace kiln::pte
