#include <algorithm>
#include <cmath>

#include "core/elements.h"
#include "export/onnx/non_max_suppression.h"
#include "export/onnx/onnx.h"
#include "export/onnx/quantized.h"
#include "ir/windows.h"

namespace kiln::onnx {
namespace {

using namespace exporting;

// The operators that need only their operands.
constexpr std::pair<Op, std::string_view> kDirect[] = {
    {Op::Neg, "Neg"},
    {Op::Abs, "Abs"},
    {Op::Floor, "Floor"},
    {Op::Round, "Round"},
    {Op::Sqrt, "Sqrt"},
    {Op::Exp, "Exp"},
    {Op::Log, "Log"},
    {Op::Sin, "Sin"},
    {Op::Cos, "Cos"},
    {Op::Tan, "Tan"},
    {Op::Asin, "Asin"},
    {Op::Acos, "Acos"},
    {Op::Atan, "Atan"},
    {Op::Sinh, "Sinh"},
    {Op::Cosh, "Cosh"},
    {Op::Tanh, "Tanh"},
    {Op::Asinh, "Asinh"},
    {Op::Acosh, "Acosh"},
    {Op::Atanh, "Atanh"},
    {Op::Erf, "Erf"},
    {Op::Not, "Not"},
    {Op::Add, "Add"},
    {Op::Sub, "Sub"},
    {Op::Mul, "Mul"},
    {Op::Div, "Div"},
    {Op::Pow, "Pow"},
    {Op::Maximum, "Max"},
    {Op::Minimum, "Min"},
    {Op::And, "And"},
    {Op::Or, "Or"},
    {Op::Xor, "Xor"},
    {Op::Equal, "Equal"},
    {Op::Less, "Less"},
    {Op::LessEqual, "LessOrEqual"},
    {Op::Where, "Where"},
    {Op::MatMul, "MatMul"},
    {Op::HardSwish, "HardSwish"},
    {Op::Gelu, "Gelu"},
};

std::vector<Setting> window_settings(const Window& window, const Shape& kernel) {
  Sizes pads = window.pad_before;
  pads.insert(pads.end(), window.pad_after.begin(), window.pad_after.end());
  std::vector<Setting> settings{{"strides", window.stride}, {"pads", pads}};
  if (is_static(kernel)) settings.emplace_back("kernel_shape", evaluate(kernel, {}));
  if (window.dilation != Sizes(kernel.size(), 1)) settings.emplace_back("dilations", window.dilation);
  return settings;
}

Slot* smallest_result(const Graph& graph, MethodResults& results) {
  std::multimap<double, Slot*> by_size;
  const auto add = [&](Slot& slot, NodeId id) {
    if (product(graph[id].type.shape) != 0) by_size.emplace(product(graph[id].type.shape).bounds().max, &slot);
  };
  for (size_t i = 0; i < graph.outputs.size(); ++i) add(results.outputs[i], graph.outputs[i]);
  for (auto& [index, slot] : results.changed_inputs) add(slot, graph.input_writes.at(index));
  for (auto& [name, slot] : results.state) add(slot, graph.state_writes.at(name));
  return by_size.empty() ? nullptr : by_size.begin()->second;
}

class Translator : Emitter {
 public:
  Translator(Document& document, Refusals& refusals, TensorPool& pool)
      : Emitter(lowering_rule(document.opset), refusals),
        document_(document),
        body_(&document.main),
        pool_(pool),
        refusals_(refusals) {}

  void translate(const Method& method, const State& state) {
    const Graph& graph = method.graph;
    std::vector<Slot> inputs;
    for (size_t i = 0; i < graph.inputs().size(); ++i) {
      inputs.push_back(input(method.input_names[i], graph[graph.inputs()[i]].type));
    }
    // State that is only written is an input too, so that callers can feed back all that they get.
    for (const auto& [name, id] : graph.state_writes) add_state(name, state.at(name).value);
    for (const Node& node : graph.nodes()) {
      if (node.op == Op::State) add_state(node.attributes.text("name"), state.at(node.attributes.text("name")).value);
    }
    MethodResults results = emit_method(method, inputs);
    if (Slot* result = smallest_result(graph, results)) *result = after_checks(*result);
    const std::vector<std::string> names = result_names(method);
    auto name = names.begin();
    for (size_t i = 0; i < graph.outputs.size(); ++i) output(*name++, results.outputs[i], graph[graph.outputs[i]].type);
    for (const auto& [index, slot] : results.changed_inputs) output(*name++, slot, body_->inputs[index].type);
    for (const auto& [key, slot] : results.state) output("new." + key, slot, graph[graph.state_writes.at(key)].type);
  }

 private:
  Slot new_slot(const std::string& what) {
    const std::string module = node() == nullptr ? "" : node()->origin->module;
    document_.names.push_back(message("{}/{}_{}", module, what, document_.names.size()));
    return static_cast<Slot>(document_.names.size()) - 1;
  }

  Slot input(const std::string& name, const Type& type) {
    const Slot slot = new_slot("input");
    if (!name.empty()) document_.names[slot] = name;
    body_->inputs.push_back({slot, type});
    return slot;
  }

  void output(const std::string& name, Slot slot, const Type& type) {
    const bool is_computed =
        !document_.initializers.contains(slot) && std::ranges::count(body_->inputs, slot, &Port::slot) == 0;
    if (name.empty() || !is_computed || std::ranges::count(body_->outputs, slot, &Port::slot) > 0)
      slot = step("Identity", {slot});
    if (!name.empty()) document_.names[slot] = name;
    body_->outputs.push_back({slot, type});
  }

  void add_state(const std::string& name, const Tensor& value) {
    if (state_.contains(name)) return;
    state_[name] = input(name, {value.dtype(), to_shape(value.shape())});
    document_.initializers[state_[name]] = value;
  }

  Slot step(std::string_view op, std::vector<Slot> inputs, std::vector<Setting> settings = {}) {
    const Slot result = new_slot(std::string(op));
    body_->steps.push_back({std::string(op), std::move(inputs), {result}, std::move(settings)});
    return result;
  }

  Slot emit_constant(const Tensor& given) override {
    const Tensor value = pool_.shared(given);
    const auto [entry, is_new] = constants_.try_emplace(constant_key(value));
    if (is_new) document_.initializers[entry->second = new_slot("constant")] = value;
    return entry->second;
  }

  Slot integers(const Sizes& values) { return emit_constant(tensor_of(DType::Int64, {std::ssize(values)}, values)); }
  Slot integer(int64_t value) { return emit_constant(tensor_of<int64_t>(DType::Int64, {}, {value})); }

  Slot sizes(const Shape& shape) {
    if (is_static(shape)) return integers(evaluate(shape, {}));
    std::vector<Slot> parts;
    for (const Dim& each : shape) {
      parts.push_back(each.is_constant() ? integers({each.constant()})
                                         : step("Unsqueeze", {size(each), integers({0})}));
    }
    return parts.size() == 1 ? parts[0] : step("Concat", parts, {{"axis", int64_t{0}}});
  }

  Slot emit_extent(Slot input, int axis) override { return step("Gather", {step("Shape", {input}), integer(axis)}); }

  Slot reshaped(Slot x, Shape shape) {
    shape = with_inferred_size(shape);
    if (document_.opset < 14 || is_static(shape)) return step("Reshape", {x, sizes(shape)});
    return step("Reshape", {x, sizes(shape)}, {{"allowzero", int64_t{1}}});
  }

  Slot sliced(Slot x, int64_t axis, const Dim& start, const Dim& end, int64_t stride) {
    return step("Slice", {x, sizes({start}), sizes({end}), integers({axis}), integers({stride})});
  }

  Slot reduction(std::string_view op, Value x) {
    const Sizes& axes = x.attributes().integers("axes");
    if (op == "ReduceSum" || document_.opset >= 18) return step(op, {slot(x.operand(0)), integers(axes)});
    return step(op, {slot(x.operand(0))}, {{"axes", axes}});
  }

  Slot mean(Value total) {
    const bool is_global_pool =
        total.rank() == 4 && total.dtype() == DType::Float32 && total.attributes().integers("axes") == Sizes{2, 3};
    return is_global_pool ? step("GlobalAveragePool", operand_slots(total)) : reduction("ReduceMean", total);
  }

  Slot rounding_step(std::string_view op, Slot x, const Rounding& rounding) {
    const Tensor zero = tensor_of<int64_t>(info(rounding.format).dtype, {}, {rounding.zero_point});
    return step(op, {x, emit_constant(tensor_of<float>(DType::Float32, {}, {rounding.scale})), emit_constant(zero)});
  }

  Slot dequantized_by_output(std::span<const Tensor> operands) {
    std::vector<Slot> inputs;
    for (const Tensor& operand : operands) inputs.push_back(emit_constant(operand));
    return step("DequantizeLinear", inputs, {{"axis", int64_t{0}}});
  }

  // A runtime fuses a layer whose every operand comes from DequantizeLinear.
  std::vector<Slot> byte_operands(Value x, const QuantizedLayer& layer, std::optional<Value> bias) {
    const NarrowWeights& weights = layer.weights;
    const bool is_depthwise =
        x.op() == Op::Conv && weights.shape[1] == 1 && x.attributes().integer("groups") == weights.outputs();
    std::vector inputs{slot(x.operand(0)), dequantized_by_output(byte_weights(weights, is_depthwise))};
    if (!bias) return inputs;
    const std::optional<Tensor> values = constant_contents(*bias);
    const std::optional<Tensor> steps = values ? integer_bias(*values, layer) : std::nullopt;
    std::vector<float> scales = weights.scales;
    for (float& scale : scales) scale *= layer.rounding.scale;
    inputs.push_back(steps
                         ? dequantized_by_output(std::array{*steps, tensor_of(DType::Float32, steps->shape(), scales)})
                         : slot(*bias));
    return inputs;
  }

  std::optional<Slot> narrow_product(Value x) {
    if (const std::optional<QuantizedLayer> layer = byte_layer_of(x)) return byte_product(x, *layer, std::nullopt);
    const std::optional<QuantizedLayer> layer = quantized_layer_of(x);
    const std::optional<BlockWeights> blocks = layer ? block_weights(layer->weights) : std::nullopt;
    if (!blocks) return std::nullopt;
    std::vector inputs{slot(x.operand(0)), emit_constant(blocks->numbers), emit_constant(blocks->scales)};
    if (blocks->zero_points.defined()) inputs.push_back(emit_constant(blocks->zero_points));
    constexpr int64_t kInt8Accuracy = 4;
    const Slot result = step("MatMulNBits", inputs,
                             {{"K", layer->weights.depth()},
                              {"N", layer->weights.outputs()},
                              {"bits", int64_t{4}},
                              {"block_size", blocks->block_size},
                              {"accuracy_level", layer->input == QuantizedLayer::Input::Float ? 0 : kInt8Accuracy}});
    body_->steps.back().is_contributed = document_.has_contributed_steps = true;
    return result;
  }

  Slot byte_product(Value x, const QuantizedLayer& layer, std::optional<Value> bias) {
    return step("Gemm", byte_operands(x, layer, bias), {{"transB", int64_t{1}}});
  }

  // Weights that no kernel reads as they are. Their arithmetic is in the file, so that they stay narrow there.
  Slot widened_weights(Value x) {
    Graph graph;
    graph.origin = x.node().origin;
    std::vector<Value> operands;
    for (const NodeId id : x.node().operands) operands.push_back(graph.add_input(x.graph()[id].type));
    graph.outputs = {info(x.op()).expand(operands, x.attributes()).id()};
    return emit_subgraph(lower(std::move(graph), lowering_rule(document_.opset), refusals_), operand_slots(x))[0];
  }

  Slot quantized(Value x) {
    const Value data = x.operand(0);
    const Slot source = absorbs(data, Op::Sigmoid) ? step("Sigmoid", operand_slots(data)) : slot(data);
    return rounding_step("QuantizeLinear", source, rounding_of(x).value());
  }

  Slot dequantized(Value x) {
    const std::optional<Rounding> rounding = rounding_of(x);
    return rounding ? rounding_step("DequantizeLinear", slot(x.operand(0)), *rounding) : widened_weights(x);
  }

  Slot convolution(Value x, std::optional<Value> bias) {
    const std::optional<QuantizedLayer> layer = byte_layer_of(x);
    std::vector<Slot> inputs = layer ? byte_operands(x, *layer, bias) : operand_slots(x);
    if (bias && !layer) inputs.push_back(slot(*bias));
    const Shape kernel(x.operand(1).shape().begin() + 2, x.operand(1).shape().end());
    Window window = window_of(x.attributes(), kernel.size());
    // A transposed convolution's size is set by how much of its last stride it covers, and is cut if that varies.
    Sizes extra;
    std::vector<int> cut_axes;
    for (int axis = 0; x.op() == Op::ConvTranspose && axis < std::ssize(kernel); ++axis) {
      const Dim least = (x.operand(0).size(axis + 2) - 1) * window.stride[axis] +
                        (kernel[axis] - 1) * window.dilation[axis] + 1 - window.pad_before[axis];
      const Dim excess = x.size(axis + 2) - least;
      const int64_t wanted = excess.is_constant() ? excess.constant() : window.stride[axis] - 1;
      if (!excess.is_constant()) cut_axes.push_back(axis + 2);
      extra.push_back(std::max<int64_t>(wanted, 0));
      window.pad_after[axis] = extra.back() - wanted;
    }
    std::vector<Setting> settings = window_settings(window, kernel);
    settings.emplace_back("group", x.attributes().integer("groups"));
    if (!extra.empty()) settings.emplace_back("output_padding", extra);
    Slot result = step(x.op() == Op::Conv ? "Conv" : "ConvTranspose", inputs, settings);
    for (const int axis : cut_axes) result = sliced(result, axis, 0, x.size(axis), 1);
    return result;
  }

  static bool is_gemm(Value x) { return x.rank() == 2 && is_floating(x.dtype()); }

  Slot gemm(Value x, std::optional<Value> addend) {
    std::vector<Slot> inputs;
    std::vector<Setting> settings;
    for (const char* name : {"transA", "transB"}) {
      const Value factor = x.operand(inputs.size());
      inputs.push_back(slot(factor.op() == Op::Permute ? factor.operand(0) : factor));
      if (factor.op() == Op::Permute) settings.emplace_back(name, int64_t{1});
    }
    if (addend) inputs.push_back(slot(*addend));
    return step("Gemm", inputs, settings);
  }

  std::optional<Slot> with_bias(Value x) {
    const Value layer = x.operand(0);
    if (layer.shape() != x.shape()) return std::nullopt;
    if (absorbs(layer, Op::MatMul) && is_gemm(layer)) {
      const std::optional<QuantizedLayer> narrow = quantized_layer_of(layer);
      if (!narrow || !narrow->weights.is_integer()) return gemm(layer, x.operand(1));
      const std::optional<Value> bias = is_constant_view(x.operand(1)) ? as_bias(x.operand(1), layer, 1) : std::nullopt;
      return bias && byte_layer_of(layer) ? std::optional(byte_product(layer, *narrow, bias)) : std::nullopt;
    }
    if (!absorbs(layer, Op::Conv) && !absorbs(layer, Op::ConvTranspose)) return std::nullopt;
    const std::optional<Value> bias = as_bias(x.operand(1), layer, 1);
    return bias ? std::optional(convolution(layer, bias)) : std::nullopt;
  }

  Slot pool(Value x) {
    std::vector<Setting> settings =
        window_settings(window_of(x.attributes(), x.rank() - 2), x.attributes().dims("kernel"));
    if (x.op() == Op::AvgPool) settings.emplace_back("count_include_pad", x.attributes().integer("count_padding"));
    return step(x.op() == Op::AvgPool ? "AveragePool" : "MaxPool", operand_slots(x), settings);
  }

  Slot clamped(Value x) {
    const double low = x.attributes().real("min");
    const double high = x.attributes().real("max");
    if (low == 0 && high == HUGE_VAL) return step("Relu", operand_slots(x));
    const auto bound = [&](double value) { return slot(scalar(x.graph(), x.dtype(), value)); };
    return step("Clip", {slot(x.operand(0)), bound(low), bound(high)});
  }

  // ONNX Runtime's Sigmoid is off by 1e-7, which is all of a small result: its logarithm is -inf from -18 down.
  Slot logistic(Value x) {
    const Slot one = slot(scalar(x.graph(), x.dtype(), 1.0));
    return step("Reciprocal", {step("Add", {step("Exp", {step("Neg", operand_slots(x))}), one})});
  }

  // SiLU can bear that error, and runtimes fuse it with the layer before.
  std::optional<Slot> self_gated(Value x) {
    for (const size_t side : {0, 1}) {
      const Value gate = x.operand(side);
      const Value data = x.operand(1 - side);
      if (!absorbs(gate, Op::Sigmoid)) continue;
      const Value seen = gate.operand(0);
      const bool is_scaled =
          seen.op() == Op::Mul && seen.operand(0).id() == data.id() && uniform_value(seen.operand(1));
      if (seen.id() == data.id() || is_scaled) return step("Mul", {slot(data), step("Sigmoid", {slot(seen)})});
    }
    return std::nullopt;
  }

  Slot resized(Value x) {
    const std::string& mode = x.attributes().text("mode");
    const bool is_nearest = mode.starts_with("nearest");
    const char* positions = is_nearest                             ? "asymmetric"
                            : x.attributes().flag("align_corners") ? "align_corners"
                                                                   : "half_pixel";
    std::vector<Setting> settings{{"mode", is_nearest ? "nearest" : mode},
                                  {"coordinate_transformation_mode", positions}};
    if (is_nearest) settings.emplace_back("nearest_mode", "floor");
    return step("Resize", {slot(x.operand(0)), kAbsent, kAbsent, sizes(x.shape())}, settings);
  }

  Slot leading_indices(Value sort, const Dim& count) {
    step("TopK", {slot(sort.operand(0)), sizes({count})},
         {{"axis", sort.attributes().integer("axis")}, {"largest", flag(sort.attributes().flag("descending"))}});
    return body_->steps.back().outputs.emplace_back(new_slot("indices"));
  }

  Slot slice_of(Value x) {
    const Attributes& settings = x.attributes();
    const int64_t axis = settings.integer("axis");
    const int64_t stride = settings.integer("step");
    const Dim& start = settings.dim("start");
    const Value whole = x.operand(0);
    if (absorbs(whole, Op::ArgSort) && whole.attributes().integer("axis") == axis && start == 0 && stride == 1) {
      return leading_indices(whole, x.size(axis));
    }
    return sliced(slot(whole), axis, start, start + x.size(axis) * stride, stride);
  }

  Slot scattered(Value x) {
    const int64_t axis = x.attributes().integer("axis");
    Value indices = x.operand(1);
    const bool is_rows = x.op() == Op::Put && axis == 0 && !x.attributes().flag("accumulate");
    if (is_rows) return step("ScatterND", {slot(x.operand(0)), slot(unsqueeze(indices, 1)), slot(x.operand(2))});
    if (x.op() == Op::Put) indices = broadcast(spread(indices, static_cast<int>(axis), x.rank()), x.operand(2).shape());
    std::vector<Setting> settings{{"axis", axis}};
    if (x.attributes().flag("accumulate")) settings.emplace_back("reduction", "add");
    if (x.op() == Op::ScatterReduce) {
      const std::string& reduction = x.attributes().text("reduction");
      settings.emplace_back("reduction", reduction == "prod" ? "mul" : reduction);
    }
    return step("ScatterElements", {slot(x.operand(0)), slot(indices), slot(x.operand(2))}, settings);
  }

  // ONNX has no assertion, but it has an error for an index that is out of range. OpenVINO's Gather ignores that.
  Slot assertion(Value x) {
    const Slot index = slot(x.operand(0));
    const Slot row = reshaped(index, {1});
    checked_ = step("GatherElements", {checked_ ? *checked_ : integers({0}), row});
    body_->steps.back().note = x.attributes().text("what");
    return index;
  }

  // A copy that needs the checks, since OpenVINO drops whatever no output needs.
  Slot after_checks(Slot value) {
    if (!checked_) return value;
    return step("Gather", {step("Unsqueeze", {value, integers({0})}), step("Squeeze", {*checked_, integers({0})})});
  }

  // The last result stands for the checks within.
  std::vector<Slot> branch(Value x) {
    const std::vector<Slot> operands = operand_slots(x);
    const std::optional<Slot> checked_outside = checked_;
    Body* outer = body_;
    Step choice{"If", {operands[0]}};
    for (const std::string name : {"then", "else"}) {
      const Graph& side = *x.attributes().subgraph(name);
      const auto body = std::make_shared<Body>();
      body_ = body.get();
      checked_ = checked_outside;
      const std::vector<Slot> results = emit_subgraph(side, std::span(operands).subspan(1));
      for (size_t i = 0; i < results.size(); ++i) output("", results[i], side[side.outputs[i]].type);
      output("", checked_ ? *checked_ : integers({0}), {DType::Int64, {1}});
      choice.settings.emplace_back(name + "_branch", body);
      choice.outputs.resize(body->outputs.size());
    }
    body_ = outer;
    for (Slot& result : choice.outputs) result = new_slot("If");
    checked_ = choice.outputs.back();
    body_->steps.push_back(choice);
    return choice.outputs;
  }

  std::vector<Slot> emit_loop(Value x) override {
    if (x.op() == Op::Cond) return branch(x);
    const Graph& test = *x.attributes().subgraph("test");
    const Graph& round = *x.attributes().subgraph("body");
    const int64_t carried = x.attributes().integer("carried");
    std::vector<Slot> operands = operand_slots(x);
    std::vector<Slot> inputs{kAbsent, emit_subgraph(test, operands)[0]};
    inputs.insert(inputs.end(), operands.begin(), operands.begin() + carried);
    const auto body = std::make_shared<Body>();
    Body* outer = std::exchange(body_, body.get());
    const std::optional<Slot> checked_outside = std::exchange(checked_, std::nullopt);
    input("", {DType::Int64, {}});
    input("", {DType::Bool, {}});
    for (int64_t i = 0; i < carried; ++i) operands[i] = input("", x.operand(i).type());
    std::vector<Slot> results = emit_subgraph(round, operands);
    std::copy_n(results.begin(), carried, operands.begin());
    output("", after_checks(emit_subgraph(test, operands)[0]), {DType::Bool, {}});
    for (size_t i = 0; i < results.size(); ++i) output("", results[i], round[round.outputs[i]].type);
    body_ = outer;
    checked_ = checked_outside;
    for (Slot& result : results) result = new_slot("Loop");
    body_->steps.push_back({"Loop", inputs, results, {{"body", body}}});
    return results;
  }

  Slot emit(Value x) override {
    const Attributes& settings = x.attributes();
    const auto axis = [&] { return Setting("axis", settings.integer("axis")); };
    if (const std::optional<Value> total = absorbed_mean(x)) return mean(*total);
    if (const std::optional<Slot> layer = x.op() == Op::Add ? with_bias(x) : std::nullopt) return *layer;
    if (const std::optional<Slot> gated = x.op() == Op::Mul ? self_gated(x) : std::nullopt) return *gated;
    if (const std::optional<Slot> narrow = x.op() == Op::MatMul ? narrow_product(x) : std::nullopt) return *narrow;
    if (x.op() == Op::MatMul && is_gemm(x)) return gemm(x, std::nullopt);
    if (const auto* direct = std::ranges::find(kDirect, x.op(), &std::pair<Op, std::string_view>::first);
        direct != std::end(kDirect)) {
      const bool is_bitwise = has_trait(x.op(), Trait::Bitwise) && x.op() != Op::Not && x.dtype() != DType::Bool;
      return step((is_bitwise ? "Bitwise" : "") + std::string(direct->second), operand_slots(x));
    }
    switch (x.op()) {
      case Op::State: return state_.at(settings.text("name"));
      case Op::Iota: return step("Range", {integer(0), size(x.size(0)), integer(1)});
      case Op::Cast: return step("Cast", operand_slots(x), {{"to", element_type(x.dtype())}});
      case Op::Quantize: return quantized(x);
      case Op::Dequantize: return dequantized(x);
      case Op::Sigmoid: return logistic(x);
      case Op::Rem: return step("Mod", operand_slots(x), {{"fmod", int64_t{1}}});
      case Op::Sum: return reduction("ReduceSum", x);
      case Op::Prod: return reduction("ReduceProd", x);
      case Op::Max: return reduction("ReduceMax", x);
      case Op::Min: return reduction("ReduceMin", x);
      case Op::ArgMax: return step("ArgMax", operand_slots(x), {axis()});
      case Op::ArgMin: return step("ArgMin", operand_slots(x), {axis()});
      case Op::CumSum: return step("CumSum", {slot(x.operand(0)), integer(settings.integer("axis"))});
      case Op::ArgSort: return leading_indices(x, x.size(settings.integer("axis")));
      case Op::Reshape: return reshaped(slot(x.operand(0)), x.shape());
      case Op::Permute: return step("Transpose", operand_slots(x), {{"perm", settings.integers("order")}});
      case Op::Broadcast: return step("Expand", {slot(x.operand(0)), sizes(x.shape())});
      case Op::Slice: return slice_of(x);
      case Op::Concat: return step("Concat", operand_slots(x), {axis()});
      case Op::Flip:
        return sliced(slot(x.operand(0)), settings.integer("axis"), -1, std::numeric_limits<int64_t>::min(), -1);
      case Op::Pad: {
        Shape amounts = settings.dims("before");
        amounts.insert(amounts.end(), settings.dims("after").begin(), settings.dims("after").end());
        return step("Pad", {slot(x.operand(0)), sizes(amounts), slot(x.operand(1))});
      }
      case Op::CheckIndex: return assertion(x);
      case Op::Take: return step("Gather", operand_slots(x), {axis()});
      case Op::Gather: return step("GatherElements", operand_slots(x), {axis()});
      case Op::Put:
      case Op::Scatter:
      case Op::ScatterReduce: return scattered(x);
      case Op::Conv:
      case Op::ConvTranspose: return convolution(x, std::nullopt);
      case Op::MaxPool:
      case Op::AvgPool: return pool(x);
      case Op::Clamp: return clamped(x);
      case Op::GeluTanh: return step("Gelu", operand_slots(x), {{"approximate", "tanh"}});
      case Op::Softmax: return step("Softmax", operand_slots(x), {axis()});
      case Op::LogSoftmax: return step("LogSoftmax", operand_slots(x), {axis()});
      case Op::LayerNorm:
        return step("LayerNormalization", operand_slots(x),
                    {{"epsilon", static_cast<float>(settings.real("epsilon"))}});
      case Op::Attention:
        return step(
            "Attention", operand_slots(x),
            {{"scale", static_cast<float>(settings.real("scale"))}, {"is_causal", flag(settings.flag("causal"))}});
      case Op::Resize: return resized(x);
      case Op::NonMaxSuppression:
        return write_non_max_suppression(
            x, [&](Value each) { return slot(each); },
            [&](auto op, auto inputs) { return step(op, std::move(inputs)); });
      default: fail<UnsupportedError>("it has no such operator");
    }
  }

  Document& document_;
  Body* body_;
  TensorPool& pool_;
  Refusals& refusals_;
  /// A zero that exists once every check so far has passed.
  std::optional<Slot> checked_;
  std::map<std::string, Slot> state_;
  std::map<std::string, Slot> constants_;
};

}  // namespace

Document translate(Method method, const State& state, int opset, TensorPool& pool) {
  Refusals refusals(message("ONNX at opset {}", opset));
  method.graph = lower(std::move(method.graph), lowering_rule(opset), refusals);
  refusals.throw_if_any();
  method.graph = with_constants_folded(method.graph);
  Document document{.name = method.name, .opset = opset};
  Translator(document, refusals, pool).translate(method, state);
  refusals.throw_if_any();
  return document;
}

}  // namespace kiln::onnx
