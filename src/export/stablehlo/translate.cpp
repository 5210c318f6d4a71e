#include <algorithm>
#include <utility>

#include "core/elements.h"
#include "export/common/channels_last.h"
#include "export/common/loops.h"
#include "export/stablehlo/fusion.h"
#include "export/stablehlo/quantization.h"
#include "export/stablehlo/translator.h"
#include "formats/json.h"
#include "passes/branches.h"

namespace kiln::stablehlo {
namespace {

using namespace exporting;

constexpr std::string_view kGetState = "kiln_get_state";
constexpr std::string_view kSetState = "kiln_set_state";

// The only reshape that is marked legal.
Value to_be_isolated(Value x) { return mark_legal(Op::Reshape, std::vector{x}, {{"shape", x.shape()}}); }

}  // namespace

Translator::Translator(Document& document, const State& state, Refusals& refusals)
    : Emitter(lower_node, refusals), document_(document), state_(state) {
  for (const auto& [name, entry] : state) variables_[name] = document.add_variable(name, entry.value);
}

void Translator::add_method(const Method& method) {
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

void Translator::add_state_functions() {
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

Slot Translator::argument(const std::string& name, const Type& type, std::vector<Port>& arguments) {
  arguments.push_back({name, function_.declare(tensor_text(type))});
  return converted(arguments.back().slot, held(type));
}

void Translator::finish(const std::vector<Port>& outputs) {
  std::vector<Slot> slots;
  for (const Port& port : outputs) slots.push_back(port.slot);
  function_.finish_block("func.return", slots);
}

void Translator::add_function(std::string_view name, const std::vector<Port>& arguments,
                              const std::vector<Port>& results, std::string_view attributes, std::string_view body) {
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

Slot Translator::converted(Slot x, const Type& type) {
  return function_.type(x) == tensor_text(type) ? x : function_.apply("stablehlo.convert", {x}, "", type);
}

// Into the held form of `type`.
Slot Translator::cast_to(Slot x, const Type& type) {
  x = converted(x, held(type));
  if (type.dtype != DType::UInt8) return x;
  const Tensor bits = tensor_of<int64_t>(DType::Int32, {}, {UINT8_MAX});
  Graph graph;
  const Value mask = broadcast(constant(graph, bits), type.shape);
  const Slot number = emit_constant(bits);
  return function_.apply("stablehlo.and", {x, type.rank() == 0 ? number : moved(mask, {number})}, "", held(type));
}

Type Translator::type_of_state(const std::string& name) const {
  return {state_.at(name).value.dtype(), to_shape(state_.at(name).value.shape())};
}

Type Translator::stored_type(const std::string& name) const {
  return {Document::stored_dtype(type_of_state(name).dtype), type_of_state(name).shape};
}

Slot Translator::load(const std::string& name) {
  const std::string type = tensor_text(stored_type(name));
  return cast_to(function_.add(type, message("util.global.load {} : {}", variables_.at(name), type)),
                 type_of_state(name));
}

void Translator::store(const std::string& name, Slot value) {
  value = converted(value, stored_type(name));
  function_.add_all(
      {}, message("util.global.store {}, {} : {}", Function::name(value), variables_.at(name), function_.type(value)));
}

Slot Translator::emit_constant(const Tensor& value) {
  if (writes_scalars_ && value.dtype() == DType::Int64) {
    return function_.add("i64", message("arith.constant {} : i64", *value.data<int64_t>()));
  }
  return cast_to(document_.load_constant(function_, value), {value.dtype(), to_shape(value.shape())});
}

Slot Translator::emit_extent(Slot input, int axis) {
  const Slot place = function_.add("index", message("arith.constant {} : index", axis));
  const Slot extent = function_.add(
      "index", message("tensor.dim {} : {}", Function::names(std::vector{input, place}), function_.type(input)));
  return function_.add("i64", message("arith.index_cast {} : index to i64", Function::name(extent)));
}

std::vector<Slot> Translator::emit_sizes(Graph graph, std::span<const Slot> inputs) {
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

Slot Translator::size_as_tensor(Slot size) {
  if (writes_scalars_) return size;
  return function_.add("tensor<i64>", message("tensor.from_elements {} : tensor<i64>", Function::name(size)));
}

Slot Translator::tensor_as_size(Slot tensor) {
  return function_.add("i64", message("tensor.extract {}[] : tensor<i64>", Function::name(tensor)));
}

// Values go in and out of it as they do for a loop.
std::vector<Slot> Translator::branch(Value x) {
  const Slot truth = slot(x.operand(0));
  std::vector<Slot> inputs;
  for (size_t i = 1; i < x.node().operands.size(); ++i) inputs.push_back(overwritable(x.operand(i)));
  const Graph& first = *x.attributes().subgraph("then");
  const Graph& second = *x.attributes().subgraph("else");
  std::vector<Slot> results;
  for (size_t i = 0; i < first.outputs.size(); ++i) {
    Type type = first[first.outputs[i]].type;
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (type.shape[axis] != second[second.outputs[i]].type.shape[axis]) type.shape[axis] = Dim::symbol(0, {});
    }
    results.push_back(function_.declare(tensor_text(held(type))));
  }
  const auto block = [&](const Graph& side) {
    Graph graph = sink_permutations(side);
    for (NodeId& id : graph.outputs) id = to_be_isolated({graph, id}).id();
    return function_.region([&] {
      std::vector<Slot> given = emit_subgraph(std::move(graph), inputs);
      for (size_t i = 0; i < given.size(); ++i) {
        const std::string type = function_.type(results[i]);
        given[i] = function_.add(
            type, message("tensor.cast {} : {} to {}", Function::name(given[i]), function_.type(given[i]), type));
      }
      function_.finish_block("stablehlo.return", given);
    });
  };
  const std::string when_true = block(first);
  const std::string when_false = block(second);
  function_.add_all(results, message("\"stablehlo.if\"({}) ({{{}}}, {{{}}}) : (tensor<i1>) -> ({})",
                                     Function::name(truth), when_true, when_false, function_.types(results)));
  return results;
}

std::vector<Slot> Translator::emit_loop(Value x) {
  if (x.op() == Op::Cond) return branch(x);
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
    const std::string body =
        function_.region([&] { function_.finish_block("stablehlo.return", emit_subgraph(std::move(graph), inputs)); });
    return message("{{ ^bb0({}):{}}}", function_.arguments(std::span(inputs).first(carried)), body);
  };
  const std::string test = block("test");
  const std::string body = block("body");
  std::vector<Slot> results;
  for (const Slot each : initial) results.push_back(function_.declare(function_.type(each)));
  function_.add_all(results, message("\"stablehlo.while\"({}) ({}, {}) : ({}) -> ({})", Function::names(initial), test,
                                     body, function_.types(initial), function_.types(initial)));
  return results;
}

SizeSource Translator::size_source() {
  return [this](const Dim& each) { return size(each); };
}

Slot Translator::emit(Value x) {
  if (writes_scalars_) return write_scalar(function_, x, operand_slots(x));
  const std::string outer = std::exchange(function_.location, x.node().origin->module);
  const Slot result = emit_tensor(x);
  function_.location = outer;
  return result;
}

Slot Translator::emit_tensor(Value x) {
  const Attributes& settings = x.attributes();

  if (x.op() == Op::Reshape && is_legal(x.node())) return isolated(x.operand(0));
  if (const std::optional<Value> narrow = before_widening(x))
    return converted(is_constant_view(*narrow) ? apart(*narrow) : slot(*narrow), x.type());
  if (is_softmax(x)) return barrier(pointwise(x), x.shape());
  if (info(x.op()).kind == OpKind::Pointwise)
    return is_shared_by_softmax(x) ? barrier(pointwise(x), x.shape()) : pointwise(x);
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
      if (is_batched(x)) return barrier(product_of(x), x.shape());
      return saves_for_backward_ || has_oversized_epilogue(x) ? unfused(product_of(x), x.shape()) : product_of(x);
    default: return moved(x, operand_slots(x));
  }
}

void translate(const Module& module, Document& document) {
  Refusals refusals("StableHLO for IREE");
  std::vector<Method> methods = module.methods;
  for (Method& method : methods) {
    require<InputError>(method.name != kGetState && method.name != kSetState && !method.name.empty(),
                        "A method for IREE cannot be called '{}'.", method.name);
    const auto arranged = [&](const Graph& graph) { return arrange_quantization(graph, arrange_layer, refusals); };
    method.graph = lower(without_stacking(throughout_branches(method.graph, arranged)), lower_node, refusals);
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
