#include <algorithm>
#include <cmath>
#include <utility>

#include "core/elements.h"
#include "export/common/channels_last.h"
#include "export/common/loops.h"
#include "export/stablehlo/dynamic.h"
#include "export/stablehlo/fusion.h"
#include "export/stablehlo/quantization.h"
#include "export/stablehlo/stablehlo.h"
#include "formats/json.h"
#include "ir/quantized.h"
#include "ir/windows.h"

namespace kiln::stablehlo {
namespace {

using namespace exporting;

constexpr std::string_view kGetState = "kiln_get_state";
constexpr std::string_view kSetState = "kiln_set_state";
constexpr int64_t kMaxFusedElements = 1024;

// The pointwise operators, and what each reduction applies.
constexpr std::pair<Op, std::string_view> kNames[] = {
    {Op::Neg, "negate"},
    {Op::Abs, "abs"},
    {Op::Floor, "floor"},
    {Op::Round, "round_nearest_even"},
    {Op::Sqrt, "sqrt"},
    {Op::Rsqrt, "rsqrt"},
    {Op::Exp, "exponential"},
    {Op::Log, "log"},
    {Op::Sin, "sine"},
    {Op::Cos, "cosine"},
    {Op::Tanh, "tanh"},
    {Op::Sigmoid, "logistic"},
    {Op::Not, "not"},
    {Op::Add, "add"},
    {Op::Sub, "subtract"},
    {Op::Mul, "multiply"},
    {Op::Div, "divide"},
    {Op::Rem, "remainder"},
    {Op::Pow, "power"},
    {Op::Atan2, "atan2"},
    {Op::Maximum, "maximum"},
    {Op::Minimum, "minimum"},
    {Op::And, "and"},
    {Op::Or, "or"},
    {Op::Xor, "xor"},
    {Op::Equal, "compare EQ,"},
    {Op::NotEqual, "compare NE,"},
    {Op::Less, "compare LT,"},
    {Op::LessEqual, "compare LE,"},
    {Op::Where, "select"},
    {Op::Sum, "add"},
    {Op::Prod, "multiply"},
    {Op::Max, "maximum"},
    {Op::Min, "minimum"},
};

std::string name_of(Op op) {
  const auto* found = std::ranges::find(kNames, op, &std::pair<Op, std::string_view>::first);
  require<UnsupportedError>(found != std::end(kNames), "it has no such operator");
  return message("stablehlo.{}", found->second);
}

// What a reduction starts from.
Value neutral_element(Graph& graph, Op op, DType dtype) {
  if (op == Op::Sum || op == Op::Prod) return scalar(graph, dtype, op == Op::Sum ? 0.0 : 1.0);
  if (is_floating(dtype)) return scalar(graph, dtype, op == Op::Max ? -HUGE_VAL : HUGE_VAL);
  const int64_t most = std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype));
  return scalar(graph, dtype, Dim(op == Op::Max ? -most - 1 : most));
}

// What a write by index makes of the old element and the new, unless it just keeps the new.
std::optional<Op> combination_of(Value write) {
  if (write.op() == Op::ScatterReduce) return op_named(write.attributes().text("reduction"));
  return write.attributes().flag("accumulate") ? std::optional(Op::Add) : std::nullopt;
}

// The only reshape that is marked legal.
Value to_be_isolated(Value x) { return mark_legal(Op::Reshape, std::vector{x}, {{"shape", x.shape()}}); }

// One entry for each axis of channels-last data.
Sizes around(Sizes spatial, int64_t other) {
  spatial.insert(spatial.begin(), other);
  spatial.push_back(other);
  return spatial;
}

std::string pairs_text(const Sizes& before, const Sizes& after) {
  std::vector<Sizes> pairs;
  for (size_t i = 0; i < before.size(); ++i) pairs.push_back({before[i], after[i]});
  return to_text(pairs);
}

// A layer's operands, as bytes if both have been widened from them. Their sums are then int32.
std::array<Value, 2> factors_of(Value a, Value b, const Dim& depth) {
  const std::optional<Value> left = before_widening(a);
  const std::optional<Value> right = before_widening(b);
  const bool are_bytes = left && right && left->dtype() == DType::Int8 && right->dtype() == DType::Int8;
  return are_bytes && depth.bounds().max <= kMaxIntegerDepth ? std::array{*left, *right} : std::array{a, b};
}

Type sums_of(Value factor, const Type& result) {
  return {factor.dtype() == DType::Int8 ? DType::Int32 : result.dtype, result.shape};
}

struct Port {
  std::string name;
  Slot slot;
};

class Translator : Emitter {
 public:
  Translator(Document& document, const State& state, Refusals& refusals)
      : Emitter(lower_node, refusals), document_(document), state_(state) {
    for (const auto& [name, entry] : state) variables_[name] = document.add_variable(name, entry.value);
  }

  void add_method(const Method& method) {
    const Graph& graph = method.graph;
    saves_for_backward_ = trains(method, state_);
    std::vector<Port> arguments;
    std::vector<Port> outputs;
    const std::string body = function_.region([&] {
      std::vector<Slot> inputs;
      for (const NodeId id : graph.inputs()) {
        inputs.push_back(argument(method.input_names[inputs.size()], graph[id].type, arguments));
      }
      const MethodResults results = emit_method(method, inputs);
      function_.location.clear();
      const std::vector<std::string> names = result_names(method);
      const auto give = [&](Slot slot, NodeId id) {
        outputs.push_back({names[outputs.size()], converted(slot, graph[id].type)});
      };
      for (size_t i = 0; i < graph.outputs.size(); ++i) give(results.outputs[i], graph.outputs[i]);
      for (const auto& [index, slot] : results.changed_inputs) give(slot, graph.input_writes.at(index));
      for (const auto& [name, slot] : results.state) store(name, slot);
      finish(outputs);
    });
    add_function(method.name, arguments, outputs, "", body);
  }

  void add_state_functions() {
    std::vector<Port> values;
    Json names = Json::array();
    std::string body = function_.region([&] {
      for (const auto& [name, entry] : state_) {
        values.push_back({name, converted(load(name), type_of_state(name))});
        names.push_back(name);
      }
      finish(values);
    });
    const std::string note =
        message(" attributes {{iree.reflection = {{names = {}}}}}", string_literal(write_json(names)));
    add_function(kGetState, {}, std::exchange(values, {}), note, body);
    body = function_.region([&] {
      for (const auto& [name, entry] : state_) store(name, argument(name, type_of_state(name), values));
      finish({});
    });
    add_function(kSetState, values, {}, note, body);
  }

 private:
  Slot argument(const std::string& name, const Type& type, std::vector<Port>& arguments) {
    arguments.push_back({name, function_.declare(tensor_text(type))});
    return converted(arguments.back().slot, held(type));
  }

  void finish(const std::vector<Port>& outputs) {
    std::vector<Slot> slots;
    for (const Port& port : outputs) slots.push_back(port.slot);
    function_.finish_block("func.return", slots);
  }

  void add_function(std::string_view name, const std::vector<Port>& arguments, const std::vector<Port>& results,
                    std::string_view attributes, std::string_view body) {
    const auto listed = [&](const std::vector<Port>& ports, bool declares) {
      std::vector<std::string> parts;
      for (const Port& port : ports) {
        const std::string value = declares ? function_.arguments({&port.slot, 1}) : function_.type(port.slot);
        parts.push_back(message("{} {{iree.abi.name = {}}}", value, string_literal(port.name)));
      }
      return join(parts, ", ");
    };
    document_.add_function(message("  func.func @{}({}) -> ({}){} {{{}}}\n", string_literal(name),
                                   listed(arguments, true), listed(results, false), attributes, body));
    function_ = {};
  }

  Slot converted(Slot x, const Type& type) {
    return function_.type(x) == tensor_text(type) ? x : function_.apply("stablehlo.convert", {x}, "", type);
  }

  // Into the held form of `type`.
  Slot cast_to(Slot x, const Type& type) {
    x = converted(x, held(type));
    if (type.dtype != DType::UInt8) return x;
    const Tensor bits = tensor_of<int64_t>(DType::Int32, {}, {UINT8_MAX});
    Graph graph;
    const Value mask = broadcast(constant(graph, bits), type.shape);
    const Slot number = emit_constant(bits);
    return function_.apply("stablehlo.and", {x, type.rank() == 0 ? number : moved(mask, {number})}, "", held(type));
  }

  Type type_of_state(const std::string& name) const {
    return {state_.at(name).value.dtype(), to_shape(state_.at(name).value.shape())};
  }

  Type stored_type(const std::string& name) const {
    return {Document::stored_dtype(type_of_state(name).dtype), type_of_state(name).shape};
  }

  Slot load(const std::string& name) {
    const std::string type = tensor_text(stored_type(name));
    return cast_to(function_.add(type, message("util.global.load {} : {}", variables_.at(name), type)),
                   type_of_state(name));
  }

  void store(const std::string& name, Slot value) {
    value = converted(value, stored_type(name));
    function_.add_all({}, message("util.global.store {}, {} : {}", Function::name(value), variables_.at(name),
                                  function_.type(value)));
  }

  Slot emit_constant(const Tensor& value) override {
    if (writes_scalars_ && value.dtype() == DType::Int64) {
      return function_.add("i64", message("arith.constant {} : i64", *value.data<int64_t>()));
    }
    return cast_to(document_.load_constant(function_, value), {value.dtype(), to_shape(value.shape())});
  }

  Slot emit_extent(Slot input, int axis) override {
    const Slot place = function_.add("index", message("arith.constant {} : index", axis));
    const Slot extent = function_.add(
        "index", message("tensor.dim {} : {}", Function::names(std::vector{input, place}), function_.type(input)));
    return function_.add("i64", message("arith.index_cast {} : index to i64", Function::name(extent)));
  }

  std::vector<Slot> emit_sizes(Graph graph, std::span<const Slot> inputs) override {
    if (std::ranges::none_of(graph.nodes(), [](const Node& each) { return is_floating(each.type.dtype); })) {
      writes_scalars_ = true;
      std::vector<Slot> results = emit_subgraph(std::move(graph), inputs);
      writes_scalars_ = false;
      return results;
    }
    // IREE's host code cannot round a float64, so the device does.
    std::vector<Slot> slots(inputs.begin(), inputs.end());
    for (Slot& each : slots) each = size_as_tensor(each);
    slots = Emitter::emit_sizes(std::move(graph), slots);
    for (Slot& each : slots) each = tensor_as_size(barrier(each));
    return slots;
  }

  Slot size_as_tensor(Slot size) override {
    if (writes_scalars_) return size;
    return function_.add("tensor<i64>", message("tensor.from_elements {} : tensor<i64>", Function::name(size)));
  }

  Slot tensor_as_size(Slot tensor) override {
    return function_.add("i64", message("tensor.extract {}[] : tensor<i64>", Function::name(tensor)));
  }

  std::vector<Slot> emit_loop(Value x) override {
    std::vector<Slot> first = operand_slots(x);
    const int64_t carried = x.attributes().integer("carried");
    const bool isolates = !x.graph().symbols.empty();
    for (int64_t i = 0; i < carried; ++i) first[i] = isolates ? isolated(x.operand(i)) : overwritable(x.operand(i));
    const std::span initial = std::span(first).first(carried);
    const auto block = [&](std::string_view name) {
      Graph graph = sink_permutations(*x.attributes().subgraph(name));
      for (NodeId& id : graph.outputs) {
        if (isolates && name == "body") id = to_be_isolated({graph, id}).id();
      }
      std::vector<Slot> inputs = first;
      for (int64_t i = 0; i < carried; ++i) inputs[i] = function_.declare(function_.type(first[i]));
      const std::string body = function_.region(
          [&] { function_.finish_block("stablehlo.return", emit_subgraph(std::move(graph), inputs)); });
      return message("{{ ^bb0({}):{}}}", function_.arguments(std::span(inputs).first(carried)), body);
    };
    const std::string test = block("test");
    const std::string body = block("body");
    std::vector<Slot> results;
    for (const Slot each : initial) results.push_back(function_.declare(function_.type(each)));
    function_.add_all(results, message("\"stablehlo.while\"({}) ({}, {}) : ({}) -> ({})", Function::names(initial),
                                       test, body, function_.types(initial), function_.types(initial)));
    return results;
  }

  // A region of two scalars, which gives `op` of them or else the second.
  std::string combiner(std::optional<Op> op, DType dtype) {
    const Type type = held({dtype, {}});
    const std::vector<Slot> pair{function_.declare(tensor_text(type)), function_.declare(tensor_text(type))};
    const std::string body = function_.region([&] {
      function_.finish_block("stablehlo.return",
                             std::vector{op ? function_.apply(name_of(*op), pair, "", type) : pair[1]});
    });
    return message("({{ ^bb0({}):{}}})", function_.arguments(pair), body);
  }

  Slot pointwise(Value x) {
    std::vector<Slot> operands;
    for (size_t i = 0; i < x.node().operands.size(); ++i) operands.push_back(slot(broadcast(x.operand(i), x.shape())));
    if (x.op() == Op::Cast) return cast_to(operands[0], x.type());
    if (x.op() != Op::Erf) return function_.apply(name_of(x.op()), operands, "", held(x.type()));
    const std::string type = tensor_text(x.type());
    return function_.add(type, message("chlo.erf {} : {} -> {}", Function::name(operands[0]), type, type));
  }

  Slot reduction(Value x) {
    const Sizes& axes = x.attributes().integers("axes");
    const Value squeezed = squeeze(x, axes);
    const Slot terms = follows_other_reduction(x) ? apart(x.operand(0)) : slot(x.operand(0));
    const std::vector<Slot> operands{terms, slot(neutral_element(x.graph(), x.op(), x.dtype()))};
    const std::string type = tensor_text(squeezed.type());
    const Slot result =
        function_.add(type, message("stablehlo.reduce({} init: {}) applies {} across dimensions = {} : ({}) -> {}",
                                    Function::name(operands[0]), Function::name(operands[1]), name_of(x.op()), axes,
                                    function_.types(operands), type));
    return moved(reshape(squeezed, x.shape()), {result});
  }

  // Stops IREE fusing what computes `x` with what reads it.
  Slot barrier(Slot x, const Shape& shape = {}) {
    const std::string text = function_.type(x);
    const Slot result = function_.add(text, message("stablehlo.optimization_barrier {} : {}", Function::name(x), text));
    return is_static(shape) ? result : write_sizes_of(function_, result, shape, size_source());
  }

  // For a value that IREE would otherwise make one huge vector of, or put on the stack.
  Slot unfused(Slot x, const Shape& shape) {
    return is_static(shape) && product(shape).constant() <= kMaxFusedElements ? x : barrier(x, shape);
  }

  Slot apart(Value x) { return barrier(slot(x), x.shape()); }
  Slot unsliced(Value x) { return is_view_of_slice(x) ? apart(x) : slot(x); }

  // Fused with a gather, IREE may compute only the elements that are gathered, though others read the rest.
  Slot whole(Value x) { return is_stored(x) ? unsliced(x) : apart(x); }

  // IREE cannot see through this choice, so it makes a real copy.
  Slot copy_of(Value x) {
    const Value truth = scalar(x.graph(), DType::Bool, 1.0);
    const Slot hidden = barrier(slot(truth));
    const Slot mask = x.rank() == 0 ? hidden : moved(broadcast(truth, x.shape()), {hidden});
    return function_.apply(name_of(Op::Where), {mask, slot(x), slot(full_like(x, 0))}, "", held(x.type()));
  }

  // For an operator that works in place.
  Slot overwritable(Value x) { return is_shared(x) ? copy_of(x) : slot(x); }

  // IREE packs values into buffers, those of a fixed size first. It loses the place of one that a loop carries if that
  // place depends on a dynamic size.
  Slot isolated(Value x) {
    if (is_static(x.shape())) return info(x.op()).kind == OpKind::View ? copy_of(x) : overwritable(x);
    return barrier(is_stored(x) ? copy_of(x) : overwritable(x), x.shape());
  }

  SizeSource size_source() {
    return [this](const Dim& each) { return size(each); };
  }

  // IREE's sort is not stable, so the places break ties.
  Slot sorted_places(Value x) {
    const auto axis = static_cast<int>(x.attributes().integer("axis"));
    const Value places = broadcast(spread(iota(x.graph(), x.size(axis)), axis, x.rank()), x.shape());
    const std::vector<Slot> operands{overwritable(x.operand(0)), slot(places)};
    std::vector<Slot> sides;
    for (const DType dtype : {x.operand(0).dtype(), x.operand(0).dtype(), DType::Int64, DType::Int64}) {
      sides.push_back(function_.declare(tensor_text({dtype, {}})));
    }
    const std::string body = function_.region([&] {
      const auto of = [&](Op op, Slot a, Slot b) {
        return function_.apply(name_of(op), {a, b}, "", {DType::Bool, {}});
      };
      const bool descends = x.attributes().flag("descending");
      const Slot leads = of(Op::Less, sides[descends ? 1 : 0], sides[descends ? 0 : 1]);
      const Slot ties = of(Op::Equal, sides[0], sides[1]);
      const Slot first = of(Op::Or, leads, of(Op::And, ties, of(Op::Less, sides[2], sides[3])));
      function_.finish_block("stablehlo.return", {&first, 1});
    });
    const std::vector<Slot> results{function_.declare(function_.type(operands[0])),
                                    function_.declare(function_.type(operands[1]))};
    function_.add_all(
        results, message("\"stablehlo.sort\"({}) <{{dimension = {} : i64}}> ({{ ^bb0({}):{}}}) : ({}) -> ({})",
                         Function::names(operands), axis, function_.arguments(sides), body, function_.types(operands),
                         function_.types(operands)));
    // Keys that nothing reads would go on the stack.
    const std::string keys = function_.type(results[0]);
    function_.add(keys, message("util.optimization_barrier {} : {}", Function::name(results[0]), keys));
    return results[1];
  }

  // IREE's constant evaluation leaves a lone conversion from fewer bits alone, but would widen the file's weights for
  // any arithmetic after it. So only a layer may see that they are constant.
  Slot layer_operand(Value x) {
    const std::optional<Value> narrow = before_widening(x);
    return narrow && is_constant_view(*narrow) ? converted(slot(*narrow), x.type()) : unsliced(x);
  }

  Slot product_of(Value x) {
    const int rank = x.rank();
    const Value b = x.operand(1);
    const bool is_swapped = swaps_last_axes(b);
    const Sizes batch = axis_range(0, rank - 2);
    std::vector<Slot> factors;
    const std::array given = factors_of(x.operand(0), is_swapped ? b.operand(0) : b, b.size(-2));
    for (const Value factor : given) {
      // IREE fails to compile the packing of a dynamic factor together with what computes it.
      // It also takes a widened byte or truth value for a signed one.
      const bool stays_apart = !is_static(factor.shape()) || !is_floating(x.dtype()) || follows_reduction(factor) ||
                               is_spread(factor) || follows_stored_mask(factor);
      factors.push_back(stays_apart ? apart(factor) : layer_operand(factor));
    }
    const Slot sums = function_.apply("stablehlo.dot_general", factors,
                                      message(", batching_dims = {} x {}, contracting_dims = [{}] x [{}]", batch, batch,
                                              rank - 1, is_swapped ? rank - 1 : rank - 2),
                                      sums_of(given[0], x.type()));
    return converted(sums, x.type());
  }

  Slot convolution(Value layer, const Type& type) {
    const Window window = window_of(layer.attributes(), 2);
    const auto [data, weights] = factors_of(channels_last_data(layer), permute(layer.operand(1), {2, 3, 1, 0}),
                                            product(layer.operand(1).shape().without_first(1)));
    const std::vector<Slot> operands{slot(data), layer_operand(weights)};
    const std::string sums = tensor_text(sums_of(data, type));
    const Slot result = function_.add(
        sums,
        message("stablehlo.convolution({}) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {{stride = "
                "{}, pad = {}, rhs_dilate = {}}} {{batch_group_count = 1 : i64, feature_group_count = {} : i64}} : "
                "({}) -> {}",
                Function::names(operands), window.stride, pairs_text(window.pad_before, window.pad_after),
                window.dilation, layer.attributes().integer("groups"), function_.types(operands), sums));
    return converted(result, type);
  }

  Slot pool(Value layer, const Type& type) {
    const Op op = layer.op() == Op::MaxPool ? Op::Max : Op::Sum;
    const Window window = window_of(layer.attributes(), 2);
    const Shape& kernel = layer.attributes().dims("kernel");
    const Slot result = function_.apply_generic(
        "stablehlo.reduce_window",
        {slot(channels_last_data(layer)), slot(neutral_element(layer.graph(), op, type.dtype))},
        message("<{{window_dimensions = {}, window_strides = {}, window_dilations = {}, padding = dense<{}> : "
                "tensor<4x2xi64>}}> {}",
                array_text(around(evaluate(kernel, {}), 1)), array_text(around(window.stride, 1)),
                array_text(around(window.dilation, 1)),
                pairs_text(around(window.pad_before, 0), around(window.pad_after, 0)), combiner(op, type.dtype)),
        type);
    if (op == Op::Max) return result;
    const Slot count = slot(full(layer.graph(), type, product(kernel).evaluate_real({})));
    return function_.apply(name_of(Op::Div), {result, count}, "", type);
  }

  Slot updated(Value x, Value values, int64_t axis, Value start) {
    std::vector<Slot> operands(x.rank() + 2, slot(scalar(x.graph(), DType::Int64, 0.0)));
    operands[0] = overwritable(x);
    operands[1] = slot(values);
    operands[axis + 2] = slot(start);
    return function_.apply("stablehlo.dynamic_update_slice", operands, "", held(x.type()));
  }

  Slot put_rows(Value x) {
    const std::optional<Op> combination = combination_of(x);
    if (!combination && x.operand(1).size(0) == 1 && is_static(x.shape())) {
      return updated(x.operand(0), x.operand(2), 0, reshape(x.operand(1), {}));
    }
    // IREE would narrow the indices itself, on the stack. It crashes as it fuses a reshape with a scatter.
    require<UnsupportedError>(x.size(0).bounds().min <= INT32_MAX, "IREE cannot write by index among 2^31 places");
    const Value places = cast(unsqueeze(x.operand(1), 1), DType::Int32);
    return function_.apply_generic(
        "stablehlo.scatter", {overwritable(x.operand(0)), apart(places), apart(x.operand(2))},
        message(
            "<{{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {}, inserted_window_dims = [0], "
            "scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}}> {}",
            axis_range(1, x.rank()), combiner(combination, x.dtype())),
        x.type());
  }

  Slot sliced(Value x, Slot source) {
    std::vector<std::string> ranges;
    for (const Dim& size : x.shape()) ranges.push_back(message("0:{}", size));
    const int64_t axis = x.attributes().integer("axis");
    const int64_t step = x.attributes().integer("step");
    const Dim& start = x.attributes().dim("start");
    ranges[axis] = message("{}:{}:{}", start, start + (x.size(axis) - 1) * step + 1, step);
    return function_.apply("stablehlo.slice", {source}, " [" + join(ranges, ", ") + "]", held(x.type()));
  }

  Slot taken(Value x, const std::vector<Slot>& operands) {
    const int64_t axis = x.attributes().integer("axis");
    Sizes others = axis_range(0, x.rank());
    std::erase(others, axis);
    Sizes sizes = evaluate(x.shape(), {});
    sizes[axis] = 1;
    return function_.apply_generic(
        "stablehlo.gather", operands,
        message("<{{dimension_numbers = #stablehlo.gather<offset_dims = {}, collapsed_slice_dims = [{}], "
                "start_index_map = [{}], index_vector_dim = 1>, slice_sizes = {}}}>",
                others, axis, axis, array_text(sizes)),
        held(x.type()));
  }

  Slot unpacked(Value x) {
    const Slot bytes = barrier(document_.load_constant(function_, constant_contents(x.operand(0)).value()));
    std::string type = tensor_text({DType::Int8, x.shape()});
    type.replace(type.rfind('8'), 1, "4");
    const Slot nibbles = function_.add(
        type, message("flow.tensor.bitcast {} : {} -> {}", Function::name(bytes), function_.type(bytes), type));
    return converted(nibbles, x.type());
  }

  Slot rows_of(Value x) {
    const Value table = x.operand(0);
    if (table.dtype() != DType::UInt8 || table.op() != Op::Constant)
      return unfused(moved(x, {whole(table), slot(x.operand(1))}), x.shape());
    // Such a table would be widened whole, to the form in which it is held.
    const Value rows = x.graph().add(Op::Take, {cast(table, DType::Int8), x.operand(1)}, x.attributes());
    const Slot bytes = document_.load_constant(function_, table.attributes().tensor("value"));
    return cast_to(unfused(moved(rows, {bytes, slot(x.operand(1))}), x.shape()), x.type());
  }

  // The operators that do no arithmetic.
  Slot moved(Value x, const std::vector<Slot>& operands) {
    const Attributes& settings = x.attributes();
    if (!symbols_of(x.node()).empty() || (!operands.empty() && !is_static(x.operand(0).shape()))) {
      const auto written = write_dynamic(function_, x, operands, size_source());
      if (written) return *written;
    }
    const auto apply = [&](std::string_view op, std::string_view rest) {
      return function_.apply(message("stablehlo.{}", op), operands, rest, held(x.type()));
    };
    switch (x.op()) {
      case Op::Iota: return function_.add(tensor_text(x.type()), "stablehlo.iota dim = 0 : " + tensor_text(x.type()));
      case Op::Reshape: return apply("reshape", "");
      case Op::Permute: return apply("transpose", message(", dims = {}", settings.integers("order")));
      case Op::Broadcast:
        return apply("broadcast_in_dim", message(", dims = {}", axis_range(x.rank() - x.operand(0).rank(), x.rank())));
      case Op::Slice: return sliced(x, operands[0]);
      case Op::Concat: return apply("concatenate", message(", dim = {}", settings.integer("axis")));
      case Op::Flip: return apply("reverse", message(", dims = [{}]", settings.integer("axis")));
      case Op::Pad:
        return apply("pad", message(", low = {}, high = {}, interior = {}", settings.dims("before"),
                                    settings.dims("after"), Sizes(x.rank())));
      case Op::Take: return taken(x, operands);
      default: fail<UnsupportedError>("it has no such operator");
    }
  }

  Slot emit(Value x) override {
    if (writes_scalars_) return write_scalar(function_, x, operand_slots(x));
    const std::string outer = std::exchange(function_.location, x.node().origin->module);
    const Slot result = emit_tensor(x);
    function_.location = outer;
    return result;
  }

  Slot emit_tensor(Value x) {
    const Attributes& settings = x.attributes();

    if (x.op() == Op::Reshape && is_legal(x.node())) return isolated(x.operand(0));
    if (const std::optional<Value> narrow = before_widening(x))
      return converted(is_constant_view(*narrow) ? apart(*narrow) : slot(*narrow), x.type());
    if (is_softmax(x)) return barrier(pointwise(x), x.shape());
    if (info(x.op()).kind == OpKind::Pointwise) return pointwise(x);
    if (is_reduction(x)) return reduction(x);
    if (const std::optional<Value> layer = channels_last_layer(x)) {
      return layer->op() == Op::Conv ? convolution(*layer, x.type()) : pool(*layer, x.type());
    }
    switch (x.op()) {
      case Op::State: return load(settings.text("name"));
      case Op::ArgSort: return sorted_places(x);
      case Op::UpdateSlice:
        return updated(x.operand(0), x.operand(1), settings.integer("axis"),
                       scalar(x.graph(), DType::Int64, settings.dim("start")));
      case Op::CheckIndex:
        write_check(function_, tensor_as_size(slot(x.operand(0))), settings.text("what"));
        return slot(x.operand(0));
      case Op::Flip: return moved(x, {unsliced(x.operand(0))});
      case Op::Dequantize: return unpacked(x);
      case Op::Take: return rows_of(x);
      case Op::Put:
      case Op::ScatterReduce: return put_rows(x);
      case Op::MatMul:
        return saves_for_backward_ || has_oversized_epilogue(x) ? unfused(product_of(x), x.shape()) : product_of(x);
      default: return moved(x, operand_slots(x));
    }
  }

  Document& document_;
  const State& state_;
  std::map<std::string, std::string> variables_;
  Function function_;
  bool writes_scalars_ = false;
  // Then most epilogues fork, in more ways than the graph shows.
  bool saves_for_backward_ = false;
};

}  // namespace

void translate(const Module& module, Document& document) {
  Refusals refusals("StableHLO for IREE");
  std::vector<Method> methods = module.methods;
  for (Method& method : methods) {
    require<InputError>(method.name != kGetState && method.name != kSetState && !method.name.empty(),
                        "A method for IREE cannot be called '{}'.", method.name);
    method.graph =
        lower(without_stacking(arrange_quantization(method.graph, arrange_layer, refusals)), lower_node, refusals);
  }
  refusals.throw_if_any();
  Translator translator(document, module.state, refusals);
  for (Method& method : methods) {
    method.graph = sink_permutations(with_constants_folded(method.graph));
    translator.add_method(method);
  }
  if (!module.state.empty()) translator.add_state_functions();
  refusals.throw_if_any();
}

}  // namespace kiln::stablehlo
