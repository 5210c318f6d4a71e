#include <algorithm>
#include <cmath>
#include <utility>

#include "core/elements.h"
#include "export/common/channels_last.h"
#include "export/common/loops.h"
#include "export/litert/document.h"
#include "export/litert/litert.h"
#include "export/litert/quantization.h"
#include "ir/quantized.h"
#include "ir/windows.h"

namespace kiln::litert {
namespace {

using namespace exporting;
using wire::Activation;

// The operators that need only their operands.
constexpr std::pair<Op, Kernel> kDirect[] = {
    {Op::Neg, Kernel::Neg},
    {Op::Abs, Kernel::Abs},
    {Op::Floor, Kernel::Floor},
    {Op::Round, Kernel::Round},
    {Op::Sqrt, Kernel::Sqrt},
    {Op::Rsqrt, Kernel::Rsqrt},
    {Op::Exp, Kernel::Exp},
    {Op::Log, Kernel::Log},
    {Op::Sin, Kernel::Sin},
    {Op::Cos, Kernel::Cos},
    {Op::Tanh, Kernel::Tanh},
    {Op::Sigmoid, Kernel::Sigmoid},
    {Op::Not, Kernel::Not},
    {Op::Add, Kernel::Add},
    {Op::Sub, Kernel::Sub},
    {Op::Mul, Kernel::Mul},
    {Op::Div, Kernel::Div},
    {Op::Rem, Kernel::FloorMod},
    {Op::Pow, Kernel::Pow},
    {Op::Maximum, Kernel::Maximum},
    {Op::Minimum, Kernel::Minimum},
    {Op::And, Kernel::And},
    {Op::Or, Kernel::Or},
    {Op::Xor, Kernel::Xor},
    {Op::Equal, Kernel::Equal},
    {Op::NotEqual, Kernel::NotEqual},
    {Op::Less, Kernel::Less},
    {Op::LessEqual, Kernel::LessEqual},
    {Op::Where, Kernel::Select},
    {Op::HardSwish, Kernel::HardSwish},
    {Op::LogSoftmax, Kernel::LogSoftmax},
};

Graph arranged(const Graph& lowered) {
  return limit_ranks(sink_permutations(with_constants_folded(lowered), kMaxElements));
}

Type held_type(const Type& type) { return {held(type.dtype), type.shape}; }
Type type_of(const Tensor& value) { return {value.dtype(), to_shape(value.shape())}; }

class Translator : Emitter {
 public:
  Translator(Document& document, const Module& module, Refusals& refusals)
      : Emitter(lower_node, refusals), document_(document), builder_(document.builder()), state_(module.state) {
    // The methods come first, so that the first is the file's main graph.
    document.bodies().resize(module.methods.size());
    if (state_.empty()) return;
    initializer_ = start_body("kiln:initial_state");
    for (const auto& [name, entry] : state_) assign(name, emit_constant(entry.value));
  }

  void add_method(int index, const Method& method) {
    const Graph& graph = method.graph;
    place_ = {&document_.bodies()[index]};
    place_.body->name = method.name;
    place_.body->has_signature = true;
    first_sizes_.clear();
    for (const Symbol& symbol : graph.symbols) first_sizes_.push_back(std::max<int64_t>(symbol.min, 1));
    if (!state_.empty()) add(Kernel::CallOnce, {}, {}, wire::CreateCallOnceOptions(builder_, initializer_));
    Names input_names;
    std::vector<Slot> inputs;
    for (const NodeId id : graph.inputs()) {
      const Slot given = input(graph[id].type);
      tensor(given).name = input_names.distinct(method.input_names[inputs.size()]);
      inputs.push_back(converted(given, held_type(graph[id].type)));
    }
    const MethodResults results = emit_method(method, inputs);
    const std::vector<std::string> names = result_names(method);
    Names output_names;
    const auto give = [&](Slot slot, NodeId id) {
      const std::string& name = names[place_.body->outputs.size()];
      tensor(output(converted(slot, graph[id].type))).name = output_names.distinct(name);
    };
    for (size_t i = 0; i < graph.outputs.size(); ++i) give(results.outputs[i], graph.outputs[i]);
    for (const auto& [position, slot] : results.changed_inputs) give(slot, graph.input_writes.at(position));
    for (const auto& [name, slot] : results.state) assign(name, after_checks(slot));
  }

 private:
  // The subgraph being written.
  struct Place {
    Body* body = nullptr;
    std::vector<Type> types;
    std::map<std::string, Slot> constants;
    std::map<std::string, Slot> variables;
    /// Zero, once every check so far has passed.
    std::optional<Slot> checked;
  };

  int start_body(const std::string& name) {
    place_ = {&document_.bodies().emplace_back()};
    place_.body->name = name;
    return static_cast<int>(document_.bodies().size()) - 1;
  }

  TensorEntry& tensor(Slot slot) { return place_.body->tensors[slot]; }

  Slot new_tensor(const Type& type) {
    const auto slot = static_cast<Slot>(place_.types.size());
    TensorEntry entry{message("{}/{}", node() == nullptr ? "" : node()->origin->module, slot), element_of(type.dtype)};
    for (const Dim& size : type.shape) {
      entry.shape.push_back(size.is_constant() ? size.constant() : -1);
      entry.first_shape.push_back(std::max<int64_t>(size.evaluate(first_sizes_), 0));
    }
    place_.types.push_back(type);
    place_.body->tensors.push_back(std::move(entry));
    return slot;
  }

  Slot input(const Type& type) { return place_.body->inputs.emplace_back(new_tensor(type)); }

  // Each output needs a tensor of its own.
  Slot output(Slot slot) {
    Body& body = *place_.body;
    const bool is_taken = std::ranges::count(body.inputs, slot) + std::ranges::count(body.outputs, slot) > 0;
    return body.outputs.emplace_back(is_taken || tensor(slot).value.defined() ? reshaped(slot, place_.types[slot])
                                                                              : slot);
  }

  void add(Kernel kernel, const std::vector<Slot>& inputs, const std::vector<Slot>& outputs, const Options& options) {
    place_.body->steps.push_back({kernel, inputs, outputs, options});
  }

  Slot step(Kernel kernel, const std::vector<Slot>& inputs, const Type& type, const Options& options = {}) {
    const Slot result = new_tensor(type);
    add(kernel, inputs, {result}, options);
    return result;
  }

  Slot converted(Slot x, const Type& type) {
    return place_.types[x].dtype == type.dtype ? x : step(Kernel::Cast, {x}, type);
  }

  Slot as_int32(Slot x) { return converted(x, {DType::Int32, place_.types[x].shape}); }

  Slot stored(const Tensor& value, const Shape& shape) {
    const Slot slot = new_tensor({value.dtype(), shape});
    tensor(slot).value = value;
    return slot;
  }

  Slot emit_constant(const Tensor& value) override {
    const auto [entry, is_new] = place_.constants.try_emplace(constant_key(value));
    if (is_new) entry->second = converted(stored(value, type_of(value).shape), held_type(type_of(value)));
    return entry->second;
  }

  // Narrow weights as the file holds them, with their axes in `order`.
  Slot narrow(Value weights, const Sizes& order) {
    const Format format = format_in(weights.attributes());
    const Tensor numbers = constant_contents(permute(weights.operand(0), order)).value();
    Quantization quantization{info(format).is_integer() ? std::vector<float>{1} : std::vector<float>()};
    if (!is_widening(weights) && format == Format::Int4) {
      const Value scales = weights.operand(1);
      quantization = {.block_scales = stored(constant_contents(scales.operand(0)).value(), scales.shape())};
    } else if (!is_widening(weights)) {
      quantization.scales = elements_of<float>(constant_contents(weights.operand(1)).value());
      quantization.axis = static_cast<int>(inverse_order(order)[0]);
    }
    const Slot slot = stored(numbers, permute(weights, order).shape());
    if (format == Format::Int4) tensor(slot).element = wire::Element::Int4;
    tensor(slot).quantization = std::move(quantization);
    return slot;
  }

  Slot layer_weights(Value weights, const Sizes& order) {
    const Value ordered = permute(weights, order);
    const bool is_packed = is_narrow_constant(weights) && weights.operand(0).shape() != weights.shape();
    if (!is_narrow_constant(weights) || (is_packed && !std::ranges::is_sorted(order))) return slot(ordered);
    const Slot numbers = narrow(weights, order);
    return weights.attributes().flag("hybrid") ? numbers : step(Kernel::Dequantize, {numbers}, ordered.type());
  }

  Slot dequantized(Value x) {
    return step(Kernel::Dequantize, {is_narrow_constant(x) ? narrow(x, axis_range(0, x.rank())) : slot(x.operand(0))},
                x.type());
  }

  Slot quantized(Value x) {
    const Rounding rounding = rounding_of(x).value();
    const Slot result = step(Kernel::Quantize, {slot(x.operand(0))}, x.type());
    tensor(result).quantization = {{rounding.scale}, rounding.zero_point};
    return result;
  }

  // Widens only the rows that it takes.
  Slot looked_up(Value x) {
    const Value table = x.operand(0);
    const std::vector inputs{as_int32(slot(x.operand(1))), narrow(table, axis_range(0, table.rank()))};
    if (table.operand(0).dtype() != DType::Float16) return step(Kernel::Lookup, inputs, x.type());
    return step(Kernel::Dequantize, {step(Kernel::Lookup, inputs, {DType::Float16, x.shape()})}, x.type());
  }

  Slot integers(const Sizes& values, Sizes shape) {
    return emit_constant(tensor_of(DType::Int32, std::move(shape), values));
  }
  Slot integers(const Sizes& values) { return integers(values, {std::ssize(values)}); }
  Slot integer(int64_t value) { return integers({value}, {}); }
  Slot short_size(const Dim& each) { return each.is_constant() ? integer(each.constant()) : as_int32(size(each)); }

  Slot packed(const std::vector<Slot>& parts) {
    const auto count = static_cast<int>(parts.size());
    return step(Kernel::Pack, parts, {DType::Int32, {count}}, wire::CreatePackOptions(builder_, count, 0));
  }

  Slot sizes(const Shape& shape) {
    if (is_static(shape)) return integers(evaluate(shape, {}));
    std::vector<Slot> parts;
    for (const Dim& each : shape) parts.push_back(short_size(each));
    return packed(parts);
  }

  Slot gathered(Slot x, Slot indices, int64_t axis, const Type& type) {
    return step(Kernel::Gather, {x, indices}, type, wire::CreateGatherOptions(builder_, static_cast<int>(axis)));
  }

  Slot emit_extent(Slot input, int axis) override {
    const Slot shape = step(Kernel::Shape, {input}, {DType::Int64, {place_.types[input].rank()}},
                            wire::CreateShapeOptions(builder_, wire::Element::Int64));
    return gathered(shape, integer(axis), 0, {DType::Int64, {}});
  }

  Slot reshaped(Slot x, Type type) {  // NOLINT(performance-unnecessary-value-param): adding tensors moves their types
    return step(Kernel::Reshape, {x, sizes(with_inferred_size(type.shape))}, type);
  }

  Slot variable(const std::string& name) {
    if (!place_.variables.contains(name)) {
      const Slot handle =
          step(Kernel::Variable, {}, {DType::Int32, {}}, wire::CreateVariableOptionsDirect(builder_, "", name.c_str()));
      tensor(handle).element = wire::Element::Resource;
      place_.variables[name] = handle;
    }
    return place_.variables[name];
  }

  void assign(const std::string& name, Slot value) { add(Kernel::Assign, {variable(name), value}, {}, {}); }

  // A delegate reorders the steps, and a refused call must not get as far as changing the state.
  Slot after_checks(Slot value) {
    if (!place_.checked) return value;
    const Slot passed = step(Kernel::Equal, {*place_.checked, integer(0)}, {DType::Bool, {}});
    const Type type = place_.types[value];
    const Type row{type.dtype, {product(type.shape)}};
    const Slot flat = reshaped(value, row);
    return reshaped(step(Kernel::Select, {passed, flat, flat}, row), type);
  }

  // Its subgraphs cannot see out, so the loop carries every operand and every symbol.
  std::vector<Slot> emit_loop(Value x) override {
    std::vector<Slot> operands = operand_slots(x);
    const size_t count = operands.size();
    const std::map<int, Slot> outer_symbols = symbols();
    for (const auto& [symbol, value] : outer_symbols) operands.push_back(value);
    Place outer = std::move(place_);
    const auto subgraph = [&](const char* name, bool passes_on) {
      const int index = start_body(message("{}:{}{}", outer.body->name, name, document_.bodies().size()));
      std::vector<Slot> inputs;
      for (const Slot operand : operands) inputs.push_back(input(outer.types[operand]));
      auto given = inputs.begin() + static_cast<int64_t>(count);
      symbols() = outer_symbols;
      for (auto& [symbol, value] : symbols()) value = *given++;
      for (const Slot result :
           emit_subgraph(arranged(*x.attributes().subgraph(name)), std::span(inputs).first(count))) {
        output(result);
      }
      std::vector<Slot>& outputs = place_.body->outputs;
      if (passes_on) outputs.insert(outputs.end(), inputs.begin() + std::ssize(outputs), inputs.end());
      return index;
    };
    const int test = subgraph("test", false);
    const int body = subgraph("body", true);
    place_ = std::move(outer);
    symbols() = outer_symbols;
    std::vector<Slot> results;
    results.reserve(operands.size());
    for (const Slot operand : operands) results.push_back(new_tensor(Type(place_.types[operand])));
    add(Kernel::While, operands, results, wire::CreateWhileOptions(builder_, test, body));
    return results;
  }

  Slot convolution(Value layer, const Type& type, std::optional<Value> bias, Activation activation) {
    const Window window = window_of(layer.attributes(), 2);
    const Value weights = layer.operand(1);
    const Slot data = slot(channels_last_data(layer));
    const Slot shift = bias ? slot(*bias) : emit_constant(Tensor::zeros(DType::Float32, {layer.size(1).constant()}));
    const auto [down, across] = std::pair<int, int>(window.stride[0], window.stride[1]);
    const auto [tall, wide] = std::pair<int, int>(window.dilation[0], window.dilation[1]);
    if (layer.op() == Op::ConvTranspose) {
      return step(Kernel::TransposeConv, {sizes(type.shape), layer_weights(weights, {1, 2, 3, 0}), data, shift}, type,
                  wire::CreateTransposeConvOptions(builder_, wire::Padding::Valid, across, down, activation));
    }
    const int64_t groups = layer.attributes().integer("groups");
    if (groups == 1 || weights.size(1) != 1) {
      return step(Kernel::Conv, {data, layer_weights(weights, {0, 2, 3, 1}), shift}, type,
                  wire::CreateConvOptions(builder_, padding_of(layer), across, down, activation, wide, tall));
    }
    const auto multiplier = static_cast<int>(layer.size(1).constant() / groups);
    return step(
        Kernel::DepthwiseConv, {data, layer_weights(weights, {1, 2, 3, 0}), shift}, type,
        wire::CreateDepthwiseOptions(builder_, padding_of(layer), across, down, multiplier, activation, wide, tall));
  }

  static wire::Padding padding_of(Value layer) {
    return is_padded_same(layer) ? wire::Padding::Same : wire::Padding::Valid;
  }

  Slot pool(Value layer, const Type& type) {
    const Sizes stride = window_of(layer.attributes(), 2).stride;
    const Sizes kernel = evaluate(layer.attributes().dims("kernel"), {});
    return step(
        layer.op() == Op::MaxPool ? Kernel::MaxPool : Kernel::AveragePool, {slot(channels_last_data(layer))}, type,
        wire::CreatePoolOptions(builder_, padding_of(layer), static_cast<int>(stride[1]), static_cast<int>(stride[0]),
                                static_cast<int>(kernel[1]), static_cast<int>(kernel[0])));
  }

  Slot resized(Value layer, const Type& type) {
    const std::vector<Slot> inputs{slot(channels_last_data(layer)), sizes(layer.attributes().dims("size"))};
    if (layer.attributes().text("mode") != "linear") return step(Kernel::ResizeNearest, inputs, type);
    const bool aligns = layer.attributes().flag("align_corners");
    return step(Kernel::ResizeBilinear, inputs, type, wire::CreateBilinearOptions(builder_, aligns, !aligns));
  }

  static bool is_linear(Value x) {
    if (x.op() != Op::MatMul || x.operand(1).rank() != 2) return false;
    return is_constant_view(x.operand(1)) ||
           (swaps_last_axes(x.operand(1)) && is_narrow_constant(x.operand(1).operand(0)));
  }

  static bool is_convolution(Value x) {
    const std::optional<Value> layer = channels_last_layer(x);
    return layer && (layer->op() == Op::Conv || layer->op() == Op::ConvTranspose);
  }

  Slot layer(Value x, std::optional<Value> bias, Activation activation) {
    if (!is_linear(x)) return convolution(x.operand(0), x.type(), bias, activation);
    const Value weights = swaps_last_axes(x.operand(1)) ? x.operand(1).operand(0) : transpose(x.operand(1));
    return step(Kernel::FullyConnected,
                {slot(x.operand(0)), layer_weights(weights, {0, 1}), bias ? slot(*bias) : kAbsent}, x.type(),
                wire::CreateFullyConnectedOptions(builder_, activation, 0, true, weights.attributes().flag("hybrid")));
  }

  // A layer, perhaps with its bias, or a sum: each can apply an activation too.
  std::optional<Slot> fused(Value x, Activation activation) {
    if (is_linear(x) || is_convolution(x)) return layer(x, std::nullopt, activation);
    if (x.op() != Op::Add || x.dtype() != DType::Float32) return std::nullopt;
    const Value first = x.operand(0);
    if ((is_linear(first) || is_convolution(first)) && absorbs(first, first.op()) && first.shape() == x.shape()) {
      const std::optional<Value> bias = as_bias(x.operand(1), first, x.rank() - 1);
      if (bias && is_constant_view(*bias)) return layer(first, bias, activation);
    }
    return step(Kernel::Add, operand_slots(x), x.type(), wire::CreateAddOptions(builder_, activation));
  }

  Slot rectified(Value x) {
    const bool has_top = x.attributes().real("max") == 6;
    if (absorbs(x.operand(0), x.operand(0).op())) {
      if (const auto result = fused(x.operand(0), has_top ? Activation::Relu6 : Activation::Relu)) return *result;
    }
    return step(has_top ? Kernel::Relu6 : Kernel::Relu, operand_slots(x), x.type());
  }

  Slot product_of(Value x) {
    const bool is_swapped = swaps_last_axes(x.operand(1));
    return step(Kernel::BatchMatMul, {slot(x.operand(0)), slot(is_swapped ? x.operand(1).operand(0) : x.operand(1))},
                x.type(), wire::CreateBatchMatMulOptions(builder_, false, is_swapped));
  }

  Slot reduction(Kernel kernel, Value x) {
    return step(kernel, {slot(x.operand(0)), integers(x.attributes().integers("axes"))}, x.type(),
                wire::CreateReduceOptions(builder_, true));
  }

  Slot place_of_extreme(Value x) {
    const int64_t axis = x.attributes().integer("axis");
    const std::vector<Slot> inputs{slot(x.operand(0)), integer(axis)};
    const Type type = squeeze(x, {axis}).type();
    return reshaped(x.op() == Op::ArgMax
                        ? step(Kernel::ArgMax, inputs, type, wire::CreateArgMaxOptions(builder_, wire::Element::Int64))
                        : step(Kernel::ArgMin, inputs, type, wire::CreateArgMinOptions(builder_, wire::Element::Int64)),
                    x.type());
  }

  Slot sorted_places(Value x) {
    const std::vector<Slot> inputs{slot(x.operand(0)), short_size(x.size(-1))};
    const std::vector<Slot> results{new_tensor(x.operand(0).type()), new_tensor({DType::Int32, x.shape()})};
    add(Kernel::TopK, inputs, results, {});
    return converted(results[1], x.type());
  }

  // Looks through the views that move no element.
  Slot reshape_of(Value x) {
    Value source = x.operand(0);
    while (source.op() == Op::Reshape ||
           (source.op() == Op::Permute && !is_legal(source.node()) && is_only_reshape(source))) {
      source = source.operand(0);
    }
    return source.shape() == x.shape() ? slot(source) : reshaped(slot(source), held_type(x.type()));
  }

  Slot sliced(Value x) {
    const int64_t axis = x.attributes().integer("axis");
    Shape starts(x.rank(), 0);
    starts[axis] = x.attributes().dim("start");
    Sizes steps(x.rank(), 1);
    steps[axis] = x.attributes().integer("step");
    Shape extents = x.shape();
    for (Dim& extent : extents) extent = extent.is_constant() ? extent : Dim(steps[axis] == 1 ? -1 : INT32_MAX);
    extents[axis] = steps[axis] == 1 ? x.size(axis) : starts[axis] + x.size(axis) * steps[axis];
    std::vector<Slot> inputs{slot(x.operand(0)), sizes(starts), sizes(extents)};
    if (steps[axis] > 1) inputs.push_back(integers(steps));
    return step(steps[axis] == 1 ? Kernel::Slice : Kernel::StridedSlice, inputs, held_type(x.type()));
  }

  Slot padded(Value x) {
    Shape amounts;
    for (int axis = 0; axis < x.rank(); ++axis) {
      amounts.insert(amounts.end(), {x.attributes().dims("before")[axis], x.attributes().dims("after")[axis]});
    }
    const Slot table = is_static(amounts) ? integers(evaluate(amounts, {}), {x.rank(), 2})
                                          : reshaped(sizes(amounts), {DType::Int32, {x.rank(), 2}});
    if (uniform_value(x.operand(1)) == 0) return step(Kernel::PadZeros, {slot(x.operand(0)), table}, x.type());
    return step(Kernel::Pad, {slot(x.operand(0)), table, slot(x.operand(1))}, x.type());
  }

  // One slice, or rows that are summed.
  Slot put_of(Value x) {
    const Value indices = x.operand(1);
    if (x.attributes().flag("accumulate")) {
      const std::vector<Slot> inputs{as_int32(slot(unsqueeze(indices, 1))), slot(x.operand(2)), sizes(x.shape())};
      return step(Kernel::Add, {slot(x.operand(0)), step(Kernel::ScatterSum, inputs, x.type())}, x.type());
    }
    std::vector<Slot> starts(x.rank(), integer(0));
    starts[x.attributes().integer("axis")] = as_int32(slot(reshape(indices, {})));
    return step(Kernel::UpdateSlice, {slot(x.operand(0)), slot(x.operand(2)), packed(starts)}, x.type());
  }

  Slot scattered_maxima(Value x) {
    const std::vector<Slot> inputs{slot(x.operand(2)), as_int32(slot(x.operand(1))), short_size(x.size(0))};
    return step(Kernel::Maximum, {slot(x.operand(0)), step(Kernel::SegmentMax, inputs, x.type())}, x.type());
  }

  // LiteRT has no assertion, but it has an error for an index that is out of range.
  Slot assertion(Value x) {
    const Slot index = slot(x.operand(0));
    const Slot zero = place_.checked ? reshaped(*place_.checked, {DType::Int32, {1}}) : integers({0});
    const Slot result = place_.checked.emplace(gathered(zero, index, 0, {DType::Int32, {}}));
    tensor(result).name = x.attributes().text("what");
    return result;
  }

  Slot emit(Value x) override {
    const Attributes& settings = x.attributes();
    const Type type = held_type(x.type());
    if (const std::optional<Value> total = absorbed_mean(x)) return reduction(Kernel::Mean, *total);
    if (const std::optional<Slot> result = fused(x, Activation::None)) return *result;
    if (const std::optional<Value> inner = channels_last_layer(x)) {
      return inner->op() == Op::Resize ? resized(*inner, type) : pool(*inner, type);
    }
    if (const auto* direct = std::ranges::find(kDirect, x.op(), &std::pair<Op, Kernel>::first);
        direct != std::end(kDirect)) {
      return step(direct->second, operand_slots(x), type);
    }
    switch (x.op()) {
      case Op::State: return step(Kernel::Read, {variable(settings.text("name"))}, type);
      case Op::Iota:
        return converted(
            step(Kernel::Range, {integer(0), short_size(x.size(0)), integer(1)}, {DType::Int32, x.shape()}), type);
      case Op::Cast: return converted(converted(slot(x.operand(0)), x.type()), type);
      case Op::Atan2:
        return step(Kernel::Atan2, {slot(broadcast(x.operand(0), x.shape())), slot(broadcast(x.operand(1), x.shape()))},
                    type);
      case Op::Sum: return reduction(Kernel::Sum, x);
      case Op::Prod: return reduction(Kernel::Prod, x);
      case Op::Max: return reduction(Kernel::Max, x);
      case Op::Min: return reduction(Kernel::Min, x);
      case Op::ArgMax:
      case Op::ArgMin: return place_of_extreme(x);
      case Op::CumSum: return step(Kernel::CumSum, {slot(x.operand(0)), integer(settings.integer("axis"))}, type);
      case Op::ArgSort: return sorted_places(x);
      case Op::Reshape: return reshape_of(x);
      case Op::Permute:
        if (is_only_reshape(x)) return reshape_of(x);
        return step(Kernel::Transpose, {slot(x.operand(0)), integers(settings.integers("order"))}, type);
      case Op::Broadcast: return step(Kernel::Broadcast, {slot(x.operand(0)), sizes(x.shape())}, type);
      case Op::Slice: return sliced(x);
      case Op::Concat:
        return step(Kernel::Concat, operand_slots(x), type,
                    wire::CreateConcatOptions(builder_, static_cast<int>(settings.integer("axis"))));
      case Op::Flip: return step(Kernel::Reverse, {slot(x.operand(0)), integers({settings.integer("axis")})}, type);
      case Op::Pad: return padded(x);
      case Op::CheckIndex: return assertion(x);
      case Op::Quantize: return quantized(x);
      case Op::Dequantize: return dequantized(x);
      case Op::Take: {
        if (is_widening(x.operand(0)) && is_narrow_constant(x.operand(0)) && x.rank() > 1 &&
            settings.integer("axis") == 0)
          return looked_up(x);
        const std::vector<Slot> operands = operand_slots(x);
        return gathered(operands[0], operands[1], settings.integer("axis"), type);
      }
      case Op::Put: return put_of(x);
      case Op::ScatterReduce: return scattered_maxima(x);
      case Op::MatMul: return product_of(x);
      case Op::Clamp: return rectified(x);
      case Op::Gelu:
      case Op::GeluTanh:
        return step(Kernel::Gelu, operand_slots(x), type, wire::CreateGeluOptions(builder_, x.op() == Op::GeluTanh));
      case Op::Softmax: return step(Kernel::Softmax, operand_slots(x), type, wire::CreateSoftmaxOptions(builder_, 1));
      default: fail<UnsupportedError>("it has no such operator");
    }
  }

  Document& document_;
  flatbuffers::FlatBufferBuilder& builder_;
  const State& state_;
  int initializer_ = 0;
  Place place_;
  Sizes first_sizes_;
};

}  // namespace

void write(const Module& module, const std::string& path) {
  Refusals refusals("LiteRT");
  std::vector<Method> methods = module.methods;
  arrange_quantization(methods, refusals);
  for (Method& method : methods) method.graph = lower(without_stacking(method.graph), lower_node, refusals);
  refusals.throw_if_any();
  Document document;
  Translator translator(document, module, refusals);
  for (int index = 0; index < std::ssize(methods); ++index) {
    methods[index].graph = arranged(methods[index].graph);
    translator.add_method(index, methods[index]);
  }
  refusals.throw_if_any();
  document.save(path, module.metadata);
}

}  // namespace kiln::litert
