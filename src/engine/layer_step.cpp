#include "engine/layer_step.h"

#include "engine/layer_shapes.h"
#include "engine/packings.h"
#include "ir/quantized.h"

namespace kiln::engine {
namespace {

using kernels::Element;

// A shallower product is often geometry that needs its precision, such as rotary angles.
constexpr int64_t kMinRoundedDepth = 16;

std::unique_ptr<kernels::Layer> plan_layer(const LayerStep& step, const Site& site,
                                           const kernels::LayerOptions& options) {
  const Node& node = step.node;
  const Array& result = site.arrays.back();
  if (step.input_factors >= 0) {
    return plan_integer_convolution(node.op == Op::QuantizedConv ? conv_shape(node.attributes, site[0], site[1], result)
                                                                 : rows_as_convolution(site[0], site[1]),
                                    static_cast<int>(node.attributes.integer("least")), site.machine());
  }
  switch (plain_form(node.op)) {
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

// One row reads each weight once. A packing then pays only if it turns the matrix so that zero inputs skip rows, and
// the sums stay in L1.
bool streams_as_it_lies(const Node& node, const Site& site) {
  constexpr int64_t kMostSums = 8192;
  const Array& result = site.arrays.back();
  if (node.op != Op::MatMul || result.size() != result.shape.back()) return false;
  return site[1].strides.back() == 1 || (*(site[1].strides.end() - 2) == 1 && result.size() > kMostSums);
}

Element element_of(DType dtype) {
  if (dtype == DType::Int8) return Element::Int8;
  return dtype == DType::BFloat16 ? Element::BFloat16 : Element::Float32;
}

}  // namespace

kernels::LayerCall LayerStep::call_in(const Frame& frame, const float* packed) const {
  const auto array = [&](int place) { return place >= 0 ? frame.at(place) : nullptr; };
  kernels::Epilogue epilogue = fixed;
  epilogue.bias = array(bias);
  epilogue.addend = array(addend);
  epilogue.scales = array(scales);
  if (scale >= 0) epilogue.scale = *frame.at(scale);
  return {frame.at(0),         packed != nullptr ? packed : frame.at(1),
          frame.at(result),    epilogue,
          frame.scratch,       frame.upcoming,
          array(input_factors)};
}

// Without the axes that only repeat the weights, so that every batch size shares one packing.
const float* LayerStep::packed_by(const kernels::Packer& packer, const Site& site) const {
  Array weights = site[1];
  for (int64_t axis = std::ssize(weights.shape) - 2; plain_form(node.op) == Op::MatMul && axis-- > 0;) {
    if (weights.strides[axis] != 0 && weights.shape[axis] != 1) continue;
    weights.shape.erase(weights.shape.begin() + axis);
    weights.strides.erase(weights.strides.begin() + axis);
  }
  return site.packings.packed(weights, message("{} {}", node.op, node.attributes), packer);
}

double LayerStep::flops(const Site& site) const {
  const Op op = plain_form(node.op);
  const Array& y = site.arrays.back();
  if (op == Op::MatMul) return 2.0 * static_cast<double>(y.size()) * static_cast<double>(site[0].shape.back());
  const Array& narrow = op == Op::Conv ? y : site[op == Op::ConvTranspose ? 0 : 1];
  const Array& weights = op == Op::ConvWeightGrad ? y : site[1];
  const int64_t pixels = narrow.size() / std::max<int64_t>(narrow.shape[1], 1);
  return 2.0 * static_cast<double>(pixels) * static_cast<double>(weights.size());
}

Launch LayerStep::bind(const Site& site) const {
  const Tensor* constant = node.op == Op::ConvWeightGrad ? nullptr : site[1].constant;
  const Element element = element_of(site[1].dtype);
  const double work = flops(site);
  const bool is_deep = work >= 2.0 * kMinRoundedDepth * static_cast<double>(site.arrays.back().size());
  const kernels::LayerOptions options{
      .prepacked = element != Element::Float32 ||
                   (constant != nullptr && !site.settings.low_memory && !streams_as_it_lies(node, site)),
      .finite_weights = constant != nullptr && site.packings.is_finite(*constant),
      .winograd = site.settings.winograd,
      .weights = element,
      .bf16_products = site.settings.bf16_products && is_deep};
  const std::shared_ptr<const kernels::Layer> layer = plan_layer(*this, site, options);
  const float* packed = options.prepacked ? packed_by(*layer, site) : nullptr;
  Launch launch{layer->name(), [this, layer, packed](const Frame& frame) { layer->run(call_in(frame, packed)); },
                layer->scratch_bytes(), work};
  for (int slot = 0; packed != nullptr && slot < site.machine().threads(); ++slot)
    launch.first_reads.push_back(layer->first_weights(packed, slot));
  return launch;
}

}  // namespace kiln::engine
