// Convolutions and matrix products, with the bias, addend and activation after them as their epilogue.
#include <algorithm>

#include "engine/layer_shapes.h"
#include "engine/lowering.h"
#include "engine/packings.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

using kernels::Activation;

// An epilogue whose arrays are known by their place among the step's reads.
struct EpiloguePlan {
  kernels::Epilogue fixed;
  int bias = -1;
  int addend = -1;
  int scale = -1;

  kernels::Epilogue in(const Frame& frame) const {
    kernels::Epilogue epilogue = fixed;
    if (bias >= 0) epilogue.bias = frame.at(bias);
    if (addend >= 0) epilogue.addend = frame.at(addend);
    if (scale >= 0) epilogue.scale = *frame.at(scale);
    return epilogue;
  }
};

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

std::unique_ptr<kernels::Layer> plan_layer(const Node& node, const Site& site, const kernels::LayerOptions& options) {
  const Array& result = site.arrays.back();
  switch (node.op) {
    case Op::MatMul: return plan_contraction(matmul_shape(site[0], site[1], result), options, site.machine());
    case Op::Conv:
      return plan_convolution(conv_shape(node.attributes, site[0], site[1], result), options, site.machine());
    case Op::ConvWeightGrad:
      return plan_weight_gradient(conv_shape(node.attributes, site[0], result, site[1]), options, site.machine());
    default:
      return plan_transposed_convolution(transposed_conv_shape(node.attributes, site[0], site[1], result), options,
                                         site.machine());
  }
}

double flops_of(const Node& node, const Site& site) {
  const Array& result = site.arrays.back();
  if (node.op == Op::MatMul)
    return 2.0 * static_cast<double>(result.size()) * static_cast<double>(site[0].shape.back());
  const Array& narrow = node.op == Op::Conv ? result : site[node.op == Op::ConvTranspose ? 0 : 1];
  const Array& weights = node.op == Op::ConvWeightGrad ? result : site[1];
  const int64_t pixels = narrow.size() / std::max<int64_t>(narrow.shape[1], 1);
  return 2.0 * static_cast<double>(pixels) * static_cast<double>(weights.size());
}

// Without the axes that only repeat them, so that every batch size shares one packing.
Array distinct_weights(const Node& node, Array weights) {
  for (int64_t axis = std::ssize(weights.shape) - 2; node.op == Op::MatMul && axis-- > 0;) {
    if (weights.strides[axis] != 0 && weights.shape[axis] != 1) continue;
    weights.shape.erase(weights.shape.begin() + axis);
    weights.strides.erase(weights.strides.begin() + axis);
  }
  return weights;
}

// One row reads each weight once. A packing then pays only if it turns the matrix so that zero inputs skip rows, and
// the sums stay in L1.
bool streams_as_it_lies(const Node& node, const Site& site) {
  constexpr int64_t kMostSums = 8192;
  const Array& result = site.arrays.back();
  if (node.op != Op::MatMul || result.size() != result.shape.back()) return false;
  return site[1].strides.back() == 1 || (*(site[1].strides.end() - 2) == 1 && result.size() > kMostSums);
}

Launch bind_layer(const Node& node, const EpiloguePlan& epilogue, const Site& site) {
  const Tensor* constant = node.op == Op::ConvWeightGrad ? nullptr : site[1].constant;
  const kernels::LayerOptions options{
      .prepacked = constant != nullptr && !site.settings.low_memory && !streams_as_it_lies(node, site),
      .finite_weights = constant != nullptr && site.packings.is_finite(*constant),
      .winograd = site.settings.winograd};
  const std::shared_ptr<const kernels::Layer> layer = plan_layer(node, site, options);
  const float* packed = options.prepacked ? site.packings.packed(distinct_weights(node, site[1]),
                                                                 message("{} {}", node.op, node.attributes), *layer)
                                          : nullptr;
  const auto run = [layer, epilogue, packed, result = site.arrays.size() - 1](const Frame& frame) {
    layer->run(
        {frame.at(0), packed != nullptr ? packed : frame.at(1), frame.at(result), epilogue.in(frame), frame.scratch});
  };
  return {layer->name(), run, layer->scratch_bytes(), flops_of(node, site)};
}

class OpenLayer : public OpenStep {
 public:
  OpenLayer(std::vector<View> reads, View result, size_t channel_axis, bool takes_bias = true)
      : reads_(std::move(reads)), result_(std::move(result)), channel_axis_(channel_axis), takes_bias_(takes_bias) {}

  bool takes_more() const { return epilogue_.fixed.activation == Activation::None; }

  void activate(const Node& node) {
    epilogue_.fixed.activation = activation_of(node.op);
    if (node.op != Op::Clamp) return;
    epilogue_.fixed.min = static_cast<float>(node.attributes.real("min"));
    epilogue_.fixed.max = static_cast<float>(node.attributes.real("max"));
  }

  bool takes_scale() const { return members.size() == 1; }

  void scale(const View& factor) {
    epilogue_.scale = static_cast<int>(reads_.size());
    reads_.push_back(factor);
  }

  bool add(const View& term) {
    const View stretched = broadcasted(term, result_.shape);
    View as_bias = result_;
    as_bias.strides.assign(result_.shape.size(), 0);
    as_bias.strides[channel_axis_] = 1;
    int* place = nullptr;
    if (epilogue_.addend < 0 && same_layout(stretched, result_)) place = &epilogue_.addend;
    if (takes_bias_ && epilogue_.bias < 0 && same_layout(stretched, as_bias)) place = &epilogue_.bias;
    if (place == nullptr) return false;
    *place = static_cast<int>(reads_.size());
    reads_.push_back(stretched);
    return true;
  }

  void close(Lowering& lowering) override {
    std::vector<std::string> names;
    names.reserve(members.size());
    for (NodeId id : members) names.push_back(to_text(lowering.graph()[id].op));
    const Node& node = lowering.graph()[members.front()];
    lowering.define(members.back(), result_);
    lowering.emit({join(names, "+"),
                   node.origin,
                   reads_,
                   {result_},
                   [node, epilogue = epilogue_](const Site& site) { return bind_layer(node, epilogue, site); },
                   {epilogue_.addend},
                   false,
                   members.size() == 1 && node.op == Op::MatMul ? StepForm::Product : StepForm::Other});
  }

 private:
  std::vector<View> reads_;
  View result_;
  size_t channel_axis_;
  bool takes_bias_;
  EpiloguePlan epilogue_;
};

std::shared_ptr<OpenLayer> open_matmul(Lowering& lowering, const Node& node) {
  const auto with_batch = [&](NodeId operand) {
    const View view = lowering.view(operand);
    Shape shape = node.type.shape;
    std::copy(view.shape.end() - 2, view.shape.end(), shape.end() - 2);
    return broadcasted(view, shape);
  };
  const View a = with_batch(node.operands[0]);
  const View b = with_batch(node.operands[1]);
  const int last = node.type.rank() - 1;
  return std::make_shared<OpenLayer>(std::vector{a, b},
                                     lowering.allocate(node.type, with_innermost(lowering.order_of(a), last)), last);
}

std::shared_ptr<OpenLayer> open_convolution(Lowering& lowering, const Node& node) {
  // An image's few channels are turned by the copy that pads it.
  constexpr int kFewChannels = 4;
  const NodeId x = node.operands[0];
  const bool is_image =
      lowering.graph()[x].type.shape[1].bounds().max <= kFewChannels && node.attributes.integer("groups") == 1;
  std::vector reads{is_image ? lowering.view(x) : lowering.contiguous_along(x, 1), lowering.view(node.operands[1])};
  if (node.op == Op::ConvWeightGrad) {
    reads[1] = lowering.contiguous_along(node.operands[1], 1);
    return std::make_shared<OpenLayer>(std::move(reads), lowering.allocate(node.type, taps_first(node.type.rank())), 0,
                                       false);
  }
  return std::make_shared<OpenLayer>(std::move(reads), lowering.allocate(node.type, channels_last(node.type.rank())),
                                     1);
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
  if (node.type.dtype != DType::Float32 || node.op < Op::MatMul || node.op > Op::ConvWeightGrad) return false;
  lowering.hold(id, node.op == Op::MatMul ? open_matmul(lowering, node) : open_convolution(lowering, node));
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
