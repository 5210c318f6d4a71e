// PyTorch's higher-order operators: regions under no_grad or autocast, branches, and loops.
#include "ir/control.h"

#include <algorithm>

#include "import/nodes.h"
#include "import/schema.h"
#include "ir/subgraphs.h"

namespace kiln {
namespace {

// A list of tensors may also name symbolic numbers. Any mixture can come as a dictionary by position.
std::vector<Json> unpacked(const Scope& scope, const Json& list) {
  const std::string& tag = tag_of(list);
  const Json& content = content_of(list);
  std::vector<Json> arguments;
  for (size_t i = 0; i < content.size(); ++i) {
    const Json& item = content.is_object() ? content.at(std::to_string(i)) : content.at(i);
    if (tag != "as_tensors") {
      arguments.push_back(content.is_object() ? item : Json({{tag.substr(0, tag.size() - 1), item}}));
      continue;
    }
    Json argument = {{"as_tensor", item}};
    for (const std::string kind : {"sym_int", "sym_bool", "sym_float"}) {
      if (scope.json().value(kind + "_values", Json::object()).contains(item.at("name")))
        argument = {{"as_" + kind, {{"as_name", item.at("name")}}}};
    }
    arguments.push_back(argument);
  }
  return arguments;
}

Value value_of(Scope& scope, const Json& argument) {
  if (tag_of(argument) != "as_tensor") return scope.number_as_value(argument);
  require<UnsupportedError>(!scope.is_complex(content_of(argument)),
                            "it passes a complex tensor; use torch.view_as_real");
  return scope.tensor(content_of(argument)).read();
}

std::vector<Value> values_at(Scope& scope, const Json& node, std::initializer_list<size_t> positions) {
  std::vector<Value> values;
  for (size_t position : positions) {
    for (const Json& argument : unpacked(scope, argument_at(node, position)))
      values.push_back(value_of(scope, argument));
  }
  return values;
}

std::vector<Json> results_of(const Scope& scope, const Json& node) {
  std::vector<Json> results;
  for (const Json& output : items_of(node.at("outputs"))) {
    const std::vector<Json> items = tag_of(output) == "as_tensors" ? unpacked(scope, output) : std::vector(1, output);
    results.insert(results.end(), items.begin(), items.end());
  }
  return results;
}

const Json& graph_at(const Json& node, size_t position) {
  return argument_at(node, position).at("as_graph").at("graph");
}

void define_results(Scope& scope, const Json& node, const std::vector<Value>& values) {
  const std::vector<Json> results = results_of(scope, node);
  require<ShapeError>(results.size() == values.size(), "its graph gives {} results, not {}", values.size(),
                      results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (tag_of(results[i]) != "as_tensor") {
      scope.define_number(results[i], values[i]);
      continue;
    }
    const Value value = checked_against_record(scope, content_of(results[i]), values[i]);
    scope.define(content_of(results[i]), TensorRef(scope.mode().tracks_gradients ? value : detach(value)));
  }
}

// A region's arguments follow its graph, whose nodes simply join those around it.
void import_region(Scope& outer, const Json& node, size_t position, const Mode& mode, MissingOperators& missing) {
  Scope inner(outer.context(), outer.symbols(), graph_at(node, position), mode);
  for (const Json& parameter : items_of(inner.json().at("inputs"))) {
    const Json& argument = argument_at(node, ++position);
    if (const std::optional<Value> number = outer.number_from_data(argument)) inner.define_number(parameter, *number);
    if (tag_of(parameter) != "as_tensor") continue;
    for (Part part : outer.parts_of(content_of(argument)))
      inner.define(content_of(parameter), outer.tensor(content_of(argument), part), part);
  }
  import_nodes(inner, missing);
  const std::vector<Json> inner_results = results_of(inner, inner.json());
  const std::vector<Json> results = results_of(outer, node);
  for (size_t i = 0; i < results.size(); ++i) {
    if (const auto number = inner.number_from_data(inner_results.at(i))) outer.define_number(results[i], *number);
    if (tag_of(results[i]) != "as_tensor") continue;
    for (Part part : outer.parts_of(content_of(results[i])))
      outer.define(content_of(results[i]), inner.tensor(content_of(inner_results[i]), part), part);
  }
}

// One more value than the JSON has parameters is the generator's state.
Subgraph import_subgraph(Scope& outer, const Json& json, std::span<const Value> like, MissingOperators& missing) {
  GraphContext context{start_subgraph(outer.graph(), like), true, std::nullopt, outer.context().random_streams};
  SymbolTable symbols = outer.symbols();
  symbols.waiting.clear();
  Scope inner(context, symbols, json, outer.inner_mode());
  const std::vector<Value> inputs = inputs_of(context.graph);
  const Json& parameters = json.at("inputs");
  if (inputs.size() > parameters.size()) context.random_state = inputs.back();
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (tag_of(parameters.at(i)) == "as_tensor") {
      inner.adopt_sizes(content_of(parameters.at(i)), inputs.at(i));
      inner.define(content_of(parameters.at(i)), TensorRef(inputs[i]));
    }
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (tag_of(parameters.at(i)) != "as_tensor" && !inner.is_settled(parameters.at(i)))
      inner.define_number(parameters.at(i), inputs.at(i));
  }
  import_nodes(inner, missing);
  for (size_t i = 0; i < parameters.size(); ++i) {
    require<UnsupportedError>(
        tag_of(parameters.at(i)) != "as_tensor" || value_of(inner, parameters.at(i)).id() == inputs[i].id(),
        "its function changes an argument in place; clone the argument first");
  }
  std::vector<Value> outputs;
  for (const Json& result : results_of(inner, json)) outputs.push_back(value_of(inner, result));
  outer.context().random_streams = context.random_streams;
  return finish_subgraph(context.graph, outputs, outer.graph());
}

void import_cond(Scope& scope, const Json& node, MissingOperators& missing) {
  std::vector<Value> operands = values_at(scope, node, {3});
  const int64_t streams = scope.context().random_streams;
  operands.push_back(full(scope.graph(), {DType::Int64, {2}}, 0));
  const std::array branches{import_subgraph(scope, graph_at(node, 1), operands, missing),
                            import_subgraph(scope, graph_at(node, 2), operands, missing)};
  if (scope.context().random_streams > streams) operands.back() = scope.random_state();
  const Value truth = reshape(cast(value_of(scope, argument_at(node, 0)), DType::Bool), {});
  define_results(scope, node, add_cond(truth, operands, branches[0], branches[1]));
}

// custom_backward(value, incoming, inputs, gradients) is how capture records an autograd.Function.
void import_custom_backward(Scope& scope, const Json& node) {
  const Value value = value_of(scope, argument_at(node, 0));
  const Value incoming = value_of(scope, argument_at(node, 1));
  define_results(scope, node,
                 {with_custom_gradient(value, incoming, values_at(scope, node, {2}), values_at(scope, node, {3}))});
}

void import_while(Scope& scope, const Json& node, MissingOperators& missing) {
  const std::vector<Value> operands = values_at(scope, node, {2, 3});
  const Subgraph given_test = import_subgraph(scope, graph_at(node, 0), operands, missing);
  Graph test = start_subgraph(scope.graph(), operands);
  const Value truth = reshape(cast(inline_subgraph(*given_test, test, inputs_of(test)).at(0), DType::Bool), {});
  const Subgraph goes_on = finish_subgraph(test, {&truth, 1}, scope.graph());
  const Subgraph body = import_subgraph(scope, graph_at(node, 1), operands, missing);
  define_results(scope, node, add_loop(operands, std::ssize(body->outputs), goes_on, body));
}

// The operands are the carried values, those that give a slice to each round, and those that all rounds share.
std::vector<Value> scan(const Subgraph& body, const std::vector<Value>& operands, int64_t carried, int64_t sliced) {
  require<ShapeError>(std::ssize(body->outputs) >= carried, "its graph does not give all that it carries");
  const auto step = [&](Value round, std::span<const Value> given) {
    std::vector<Value> inputs(given.begin(), given.end());
    for (int64_t i = carried; i < carried + sliced; ++i) inputs[i] = slice_for_round(inputs[i], round);
    return inline_subgraph(*body, round.graph(), inputs);
  };
  // A symbol from the data has one value at a time, so rounds that find one cannot lie side by side.
  const bool finds_sizes = std::ranges::any_of(body->nodes(), [](const Node& node) { return is_control(node.op); });
  const Dim rounds = operands.at(carried).size(0);
  return finds_sizes ? repeat(rounds, operands, carried, step) : repeat_or_unroll(rounds, operands, carried, step);
}

Value first_slice(Value x) { return full(x.graph(), {x.dtype(), x.shape().without_first(1)}, 0); }

// map(f, xs, shared) is scan(f, carried, xs, shared) with nothing carried.
void import_scan(Scope& scope, const Json& node, bool carries, MissingOperators& missing) {
  const int64_t carried = carries ? std::ssize(values_at(scope, node, {1})) : 0;
  const int64_t sliced = std::ssize(values_at(scope, node, {carries ? 2U : 1U}));
  const std::vector<Value> operands = carries ? values_at(scope, node, {1, 2, 3}) : values_at(scope, node, {1, 2});
  std::vector<Value> like = operands;
  for (int64_t i = carried; i < carried + sliced; ++i) like[i] = first_slice(like[i]);
  define_results(scope, node,
                 scan(import_subgraph(scope, graph_at(node, 0), like, missing), operands, carried, sliced));
}

// The first slice starts the carry, and each round gives its new carry as a result too.
void import_associative_scan(Scope& scope, const Json& node, MissingOperators& missing) {
  const std::vector<Value> inputs = values_at(scope, node, {1});
  const int64_t count = std::ssize(inputs);
  std::vector<Value> operands = values_at(scope, node, {1, 1, 2});
  std::vector<Value> like = operands;
  for (int64_t i = 0; i < count; ++i) {
    like[i] = like[count + i] = operands[i] = squeeze(slice(inputs[i], 0, 0, 1), {0});
    operands[count + i] = slice(inputs[i], 0, 1, inputs[i].size(0) - 1);
  }
  Graph body = *import_subgraph(scope, graph_at(node, 0), like, missing);
  for (int64_t i = 0; i < count; ++i) body.outputs.push_back(body.outputs.at(i));
  const std::vector<Value> later = scan(std::make_shared<const Graph>(body), operands, count, count);
  std::vector<Value> values;
  for (int64_t i = 0; i < count; ++i) values.push_back(concat({unsqueeze(operands[i], 0), later.at(count + i)}, 0));
  define_results(scope, node, values);
}

// with_effects(token, operator, arguments...) only fixes the order of prints and checks, which have no results.
void import_effect(Scope& scope, const Json& node) {
  const auto target = content_of(argument_at(node, 1)).get<std::string>();
  const Json inner = {{"inputs", Json(node.at("inputs").begin() + 2, node.at("inputs").end())},
                      {"outputs", Json::array()}};
  require<UnsupportedError>(import_number(scope, inner, operator_name(target)),
                            "Kiln cannot run {}, which has side effects", target);
}

}  // namespace

bool import_higher_order(Scope& scope, const Json& node, std::string_view name, MissingOperators& missing) {
  if (name == "kiln.custom_backward.default") {
    import_custom_backward(scope, node);
    return true;
  }
  constexpr std::string_view kPrefix = "higher_order.";
  if (!name.starts_with(kPrefix)) return false;
  name.remove_prefix(kPrefix.size());
  Mode mode = scope.inner_mode();
  if (name == "wrap_with_set_grad_enabled") {
    mode.tracks_gradients = content_of(argument_at(node, 0)).get<bool>();
    import_region(scope, node, 1, mode, missing);
  } else if (name == "wrap_with_autocast") {
    if (content_of(argument_at(node, 0)) == "cpu") mode.autocasts = content_of(argument_at(node, 2)).get<bool>();
    import_region(scope, node, 4, mode, missing);
  } else if (name == "with_effects") {
    import_effect(scope, node);
  } else if (name == "cond") {
    import_cond(scope, node, missing);
  } else if (name == "while_loop") {
    import_while(scope, node, missing);
  } else if (name == "map_impl" || name == "scan") {
    import_scan(scope, node, name == "scan", missing);
  } else if (name == "associative_scan") {
    import_associative_scan(scope, node, missing);
  } else {
    fail<UnsupportedError>("Kiln has no such operator");
  }
  return true;
}

}  // namespace kiln
