// Convolutions and matrix products, with the bias, addend and activation after them as their epilogue.
#include <algorithm>

#include "engine/layer_step.h"
#include "engine/lowering.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "kernels/convolution.h"

namespace kiln::engine {
namespace {

using kernels::Activation;

Activation activation_of(Op op) {
  switch (op) {
    case Op::Clamp: return Activation::Clamp;
    case Op::Sigmoid: return Activation::Sigmoid;
    case Op::Silu: return Activation::Silu;
    case Op::Gelu: return Activation::Gelu;
    case Op::GeluTanh: return Activation::GeluTanh;
    case Op::HardSwish: return Activation::HardSwish;
    default: return Activation::None;
  }
}

class OpenLayer : public OpenStep {
 public:
  OpenLayer(const Node& node, std::vector<View> reads, View result, int channel_axis)
      : reads_(std::move(reads)), result_(std::move(result)), channel_axis_(channel_axis), layer_{node} {
    if (reads_.size() > 2) layer_.scales = 2;
    if (reads_.size() > 3) layer_.input_factors = 3;
  }

  bool takes_more() const { return layer_.fixed.activation == Activation::None; }

  void activate(const Node& node) {
    layer_.fixed.activation = activation_of(node.op);
    if (node.op != Op::Clamp) return;
    layer_.fixed.min = static_cast<float>(node.attributes.real("min"));
    layer_.fixed.max = static_cast<float>(node.attributes.real("max"));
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
    if (layer_.node.op != Op::ConvWeightGrad && layer_.bias < 0 && same_layout(stretched, as_bias))
      place = &layer_.bias;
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
    layer_.result = static_cast<int>(reads_.size());
    const auto layer = std::make_shared<const LayerStep>(layer_);
    lowering.emit({.operators = join(names, "+"),
                   .origin = layer_.node.origin,
                   .reads = reads_,
                   .writes = {result_},
                   .bind = [layer](const Site& site) { return layer->bind(site); },
                   .overwritable = {layer_.addend},
                   .form = members.size() == 1 && layer_.node.op == Op::MatMul ? StepForm::Product : StepForm::Other,
                   .layer = layer});
  }

 private:
  bool takes_any_strides() const {
    const bool needs_dense_rows = layer_.node.op == Op::QuantizedMatMul && layer_.input_factors >= 0;
    return layer_.addend < 0 && layer_.node.op != Op::ConvWeightGrad && !needs_dense_rows;
  }

  std::vector<View> reads_;
  View result_;
  int channel_axis_;
  LayerStep layer_;
};

// The input and the weights, and then a quantised layer's scales and factors.
std::vector<View> with_scales(Lowering& lowering, const Node& node, std::vector<View> reads) {
  for (size_t i = 2; i < node.operands.size(); ++i) reads.push_back(lowering.dense(node.operands[i], {0}));
  return reads;
}

std::shared_ptr<OpenLayer> open_matmul(Lowering& lowering, const Node& node) {
  const auto with_batch = [&](const View& view) {
    Shape shape = node.type.shape;
    std::copy(view.shape.end() - 2, view.shape.end(), shape.end() - 2);
    return broadcasted(view, shape);
  };
  const int last = node.type.rank() - 1;
  View a = lowering.view(node.operands[0]);
  const Sizes order = with_innermost(lowering.order_of(with_batch(a)), last);
  // The integer kernel takes the rows as one run.
  a = with_batch(node.operands.size() == 4 ? lowering.dense(node.operands[0], order) : a);
  const View b = with_batch(lowering.view(node.operands[1]));
  return std::make_shared<OpenLayer>(node, with_scales(lowering, node, {a, b}), lowering.allocate(node.type, order),
                                     last);
}

std::shared_ptr<OpenLayer> open_convolution(Lowering& lowering, const Node& node) {
  const NodeId x = node.operands[0];
  const bool is_image =
      lowering.graph()[x].type.shape[1].bounds().max <= kernels::kFewChannels && node.attributes.integer("groups") == 1;
  std::vector reads{is_image ? lowering.view(x) : lowering.contiguous_along(x, 1), lowering.view(node.operands[1])};
  if (node.op == Op::ConvWeightGrad) {
    reads[1] = lowering.contiguous_along(node.operands[1], 1);
    return std::make_shared<OpenLayer>(node, std::move(reads),
                                       lowering.allocate(node.type, taps_first(node.type.rank())), 0);
  }
  return std::make_shared<OpenLayer>(node, with_scales(lowering, node, std::move(reads)),
                                     lowering.allocate(node.type, channels_last(node.type.rank())), 1);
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
  const auto step = lowering.open_step_of(id);
  return step && !std::dynamic_pointer_cast<OpenLayer>(step) && lowering.graph()[id].type == type &&
         lowering.uses(id) == 1;
}

}  // namespace

bool lower_layer(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const Op op = plain_form(node.op);
  if (node.type.dtype != DType::Float32 || !has_trait(op, Trait::Contraction)) return false;
  if (op != node.op && !lowering.is_constant(lowering.view(node.operands[1]))) return false;
  lowering.hold(id, op == Op::MatMul ? open_matmul(lowering, node) : open_convolution(lowering, node));
  return true;
}

bool fuse_into_layer(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (node.op != Op::Add && node.op != Op::Mul && activation_of(node.op) == Activation::None) return false;
  // Of two open layers the later one takes the sum, so that the steps keep the graph's order.
  std::vector<NodeId> operands = node.operands;
  std::ranges::sort(operands, std::greater());
  for (size_t side = 0; side < operands.size(); ++side) {
    const NodeId operand = operands[side];
    const auto layer = std::dynamic_pointer_cast<OpenLayer>(lowering.open_step_of(operand));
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
