// Convolutions and matrix products, with the bias, addend and activation after them as their epilogue.
#include <algorithm>

#include "core/elements.h"
#include "core/window.h"
#include "engine/plan/lowering.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/strided.h"

namespace kiln::engine {
namespace {

bool is_activation(Op op) { return has_trait(op, Trait::Activation) || op == Op::Sigmoid; }

// A layer's step, and the views that it reads after its input and weights.
struct Operands {
  LayerStep layer;
  NodeId input;
  std::vector<View> reads = std::vector<View>(2);

  int add(View view) {
    reads.push_back(std::move(view));
    return static_cast<int>(reads.size()) - 1;
  }
};

class LayerGroup : public FusionGroup {
 public:
  LayerGroup(Operands operands, View result, int channel_axis)
      : reads_(std::move(operands.reads)),
        result_(std::move(result)),
        channel_axis_(channel_axis),
        layer_(std::move(operands.layer)) {}

  bool takes_more() const { return !layer_.activation; }

  void activate(const Node& node) {
    layer_.activation = node.op;
    if (node.op != Op::Clamp) return;
    layer_.min = static_cast<float>(node.attributes.real("min"));
    layer_.max = static_cast<float>(node.attributes.real("max"));
  }

  bool takes_scale() const { return members.size() == 1; }

  void scale(const View& factor) {
    layer_.scale = static_cast<int>(reads_.size());
    reads_.push_back(factor);
  }

  bool add(const View& term) {
    const View stretched = broadcasted(term, result_.shape);
    View as_bias = result_;
    as_bias.strides.assign(result_.shape.size(), 0);
    as_bias.strides[channel_axis_] = 1;
    int* place = nullptr;
    if (layer_.addend < 0 && same_layout(stretched, result_)) place = &layer_.addend;
    if (layer_.op != Op::ConvWeightGrad && layer_.bias < 0 && same_layout(stretched, as_bias)) place = &layer_.bias;
    if (place == nullptr) return false;
    *place = static_cast<int>(reads_.size());
    reads_.push_back(stretched);
    return true;
  }

  void close(Lowering& lowering) override {
    std::vector<std::string> names;
    names.reserve(members.size());
    for (NodeId id : members) names.push_back(to_text(lowering.graph()[id].op));
    if (takes_any_strides()) {
      const Sizes order = with_innermost(lowering.order_of(result_), channel_axis_);
      result_ = lowering.concatenations().claim_place(lowering, members.back(), order).value_or(result_);
    }
    lowering.define(members.back(), result_);
    lowering.emit({join(names, "+"), lowering.graph()[members[0]].origin, reads_, {result_}, layer_, {layer_.addend}});
  }

 private:
  bool takes_any_strides() const {
    const bool needs_dense_rows = layer_.op == Op::MatMul && layer_.input;
    return layer_.addend < 0 && layer_.op != Op::ConvWeightGrad && !needs_dense_rows;
  }

  std::vector<View> reads_;
  View result_;
  int channel_axis_;
  LayerStep layer_;
};

// The forms are those that `match_quantized_layers` leaves.
void read_weights(Lowering& lowering, NodeId id, Operands& operands) {
  const Graph& graph = lowering.graph();
  LayerStep& layer = operands.layer;
  const bool is_transposed = is_part_of_a_layer(graph, graph[id]) && graph[id].op == Op::Permute;
  const Sizes order = is_transposed ? graph[id].attributes.integers("order") : row_major(graph[id].type.rank());
  const auto turned = [&](const View& view) { return permuted(view, order); };
  if (is_transposed) id = graph[id].operands[0];
  if (graph[id].attributes.flag("experts")) {
    layer.experts = operands.add(lowering.dense(graph[id].operands[1], {0}));
    id = graph[id].operands[0];
  }
  const Node& node = graph[id];
  const bool is_narrow = node.op == Op::Dequantize;
  const Node& stored = is_narrow ? graph[node.operands[0]] : node;
  View values = lowering.view(is_narrow ? node.operands[0] : id);
  WeightType& type = layer.weights;
  if (stored.op == Op::Constant) {
    values.shape = node.type.shape;
    values.strides = dense_strides(values.shape, row_major(node.type.rank()));
    const Tensor& tensor = stored.attributes.tensor("value");
    if (layer.op == Op::Conv) type.facts = facts_of(tensor, false);
    if (layer.op == Op::MatMul && (is_transposed || tensor.rank() == 2) && tensor.size() > 0)
      type.facts =
          facts_of(tensor.reshaped({tensor.size() / tensor.shape().back(), tensor.shape().back()}), !is_transposed);
  }
  operands.reads[1] = turned(values);
  if (is_narrow) type.format = format_in(node.attributes);
  if (!is_narrow || node.operands.size() == 1) return;
  const View scales = turned(lowering.view(node.operands[1]));
  type.scales = operands.add(scales);
  if (node.operands.size() > 2) type.zero_points = operands.add(turned(lowering.view(node.operands[2])));
  const Dim& groups = *(scales.shape.end() - 2);
  if (layer.op == Op::MatMul && (groups != 1 || type.zero_points >= 0))
    type.group_size = (operands.reads[1].shape.end() - 2)->constant() / groups.constant();
}

Operands operands_of(Lowering& lowering, const Node& node) {
  const Graph& graph = lowering.graph();
  Operands operands{{node.op, node.attributes}, node.operands[0]};
  const bool is_rounded = graph[operands.input].op == Op::Dequantize;
  if (!is_rounded) lowering.settle(operands.input);  // so that the steps keep the operands' order
  read_weights(lowering, node.operands[1], operands);
  if (!is_rounded) return operands;
  const Node& rounding = graph[graph[operands.input].operands[0]];
  const Tensor& zero_point = graph[rounding.operands[2]].attributes.tensor("value");
  const View factors = lowering.dense(rounding.operands[1], row_major(rounding.type.rank()));
  operands.layer.input = {operands.add(factors), static_cast<int>(elements_of<float>(zero_point)[0])};
  operands.input = rounding.operands[0];
  return operands;
}

View with_batch_of(const Node& product, const View& operand) {
  Shape shape = product.type.shape;
  std::copy(operand.shape.end() - 2, operand.shape.end(), shape.end() - 2);
  return broadcasted(operand, shape);
}

std::shared_ptr<LayerGroup> open_matmul(Lowering& lowering, const Node& node) {
  const auto with_batch = [&](const View& view) { return with_batch_of(node, view); };
  const int last = node.type.rank() - 1;

  Operands operands = operands_of(lowering, node);
  const View a = lowering.view(operands.input);
  const Sizes order = with_innermost(lowering.order_of(with_batch(a)), last);
  // Integer products take the rows as one run.
  operands.reads[0] = with_batch(operands.layer.input ? lowering.dense(operands.input, order) : a);
  if (operands.layer.experts < 0) operands.reads[1] = with_batch(operands.reads[1]);
  return std::make_shared<LayerGroup>(std::move(operands), lowering.allocate(node.type, order), last);
}

std::shared_ptr<LayerGroup> open_convolution(Lowering& lowering, const Node& node) {
  Operands operands = operands_of(lowering, node);
  const NodeId x = operands.input;
  const bool is_image =
      lowering.graph()[x].type.shape[1].bounds().max <= kImageChannels && node.attributes.integer("groups") == 1;
  operands.reads[0] = is_image ? lowering.view(x) : lowering.contiguous_along(x, 1);
  if (node.op != Op::ConvWeightGrad)
    return std::make_shared<LayerGroup>(std::move(operands),
                                        lowering.allocate(node.type, channels_last(node.type.rank())), 1);
  operands.reads[1] = lowering.contiguous_along(node.operands[1], 1);
  return std::make_shared<LayerGroup>(std::move(operands), lowering.allocate(node.type, taps_first(node.type.rank())),
                                      0);
}

// Whether a product goes straight into a sum with finished state, as in plain gradient descent. Any other product
// is better left to the loop that the rest of its formula needs anyway.
bool is_added_to_state(const Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph();
  if (lowering.uses(id) != 1 || id + 1 == graph.size() || graph[id + 1].op != Op::Add) return false;
  return graph[id + 1].operands[0] == id && graph[graph[id + 1].operands[1]].op == Op::State;
}

// A sum with such a value belongs in its loop, which would otherwise have to store it first.
bool is_in_open_loop(const Lowering& lowering, NodeId id, const Type& type) {
  const auto step = lowering.group_of(id);
  return step && !std::dynamic_pointer_cast<LayerGroup>(step) && lowering.graph()[id].type == type &&
         lowering.uses(id) == 1;
}

}  // namespace

bool is_part_of_a_layer(const Graph& graph, const Node& node) {
  const Node& own = node.op == Op::Permute ? graph[node.operands[0]] : node;
  return own.op == Op::Quantize || own.op == Op::Dequantize || (own.op == Op::Take && own.attributes.flag("experts"));
}

View stored_view(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  return lowering.view(node.op == Op::Dequantize ? node.operands[0] : id);
}

bool lower_layer(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (!lowering.support().has_kernel(LayerStep{node.op}, node.type.dtype)) return false;
  lowering.hold(id, node.op == Op::MatMul ? open_matmul(lowering, node) : open_convolution(lowering, node));
  return true;
}

bool lower_wide_product(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const OperatorStep step{node.op, node.attributes};
  if (!has_trait(node.op, Trait::Contraction) || !lowering.support().has_kernel(step, node.type.dtype)) return false;
  const int rank = node.type.rank();
  std::vector reads{lowering.view(node.operands[0]), node.op == Op::ConvWeightGrad
                                                         ? lowering.contiguous_along(node.operands[1], 1)
                                                         : lowering.view(node.operands[1])};
  Sizes order = node.op == Op::Conv ? channels_last(rank) : taps_first(rank);
  if (node.op == Op::MatMul) {
    for (View& read : reads) read = with_batch_of(node, read);
    order = row_major(rank);
  }
  lowering.emit(id, reads, {lowering.allocate(node.type, order)}, step);
  return true;
}

bool fuse_into_layer(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (node.op != Op::Add && node.op != Op::Mul && !is_activation(node.op)) return false;
  // Of two open layers the later one takes the sum, so that the steps keep the graph's order.
  std::vector<NodeId> operands = node.operands;
  std::ranges::sort(operands, std::greater());
  for (size_t side = 0; side < operands.size(); ++side) {
    const NodeId operand = operands[side];
    const auto layer = std::dynamic_pointer_cast<LayerGroup>(lowering.group_of(operand));
    if (!layer || !layer->takes_more() || lowering.uses(operand) != 1 || lowering.graph()[operand].type != node.type)
      continue;
    if (node.op == Op::Mul) {
      if (!layer->takes_scale() || lowering.graph()[operands[1 - side]].type.rank() > 0 ||
          !is_added_to_state(lowering, id))
        continue;
      layer->scale(lowering.view(operands[1 - side]));
    } else if (node.op != Op::Add) {
      layer->activate(node);
    } else if (is_in_open_loop(lowering, operands[1 - side], node.type) ||
               !layer->add(lowering.view(operands[1 - side]))) {
      continue;
    }
    lowering.hold(id, layer);
    return true;
  }
  return false;
}

}  // namespace kiln::engine
