#include "export/executorch/llm_runner.h"

#include <algorithm>

#include "formats/json.h"
#include "ir/builder.h"
#include "ir/control.h"

namespace kiln::executorch {
namespace {

const Method* method_named(const Module& module, std::string_view name) {
  const auto found = std::ranges::find(module.methods, name, &Method::name);
  return found == module.methods.end() ? nullptr : &*found;
}

const Type& input_type(const Graph& graph, size_t index) { return graph[graph.inputs()[index]].type; }

// The runner passes the position as a row of one.
Graph with_position_row(Graph decode) {
  Graph graph;
  graph.symbols = decode.symbols;
  graph.guards = decode.guards;
  const std::vector inputs{graph.add_input(input_type(decode, 0)), reshape(graph.add_input({DType::Int64, {1}}), {})};
  for (const auto& [name, id] : decode.state_writes) decode.outputs.push_back(id);
  const std::vector<Value> results = inline_subgraph(decode, graph, inputs);
  auto result = results.begin();
  graph.outputs = {result->id()};
  for (const auto& [name, id] : decode.state_writes) graph.state_writes[name] = (++result)->id();
  return graph;
}

std::vector<pte::Value> end_tokens(const Module& module) {
  const auto found = module.metadata.find("generation");
  if (found == module.metadata.end()) return {};
  const Json options = parse_json(found->second);
  std::vector<pte::Value> tokens;
  // One number is iterated as a list of itself.
  for (const Json& token : options.is_object() ? options.value("eos_token_id", Json()) : Json()) {
    if (token.is_number_integer()) tokens.emplace_back(token.get<int64_t>());
  }
  return tokens;
}

}  // namespace

bool suits_llm_runner(const Module& module) {
  const Method* decode = method_named(module, "decode");
  const Method* record = method_named(module, "cached_tokens");
  if (decode == nullptr || record == nullptr || method_named(module, "arrange") != nullptr) return false;
  const Graph& graph = decode->graph;
  return graph.inputs().size() == 2 && graph.outputs.size() == 1 && graph.input_writes.empty() &&
         input_type(graph, 0).rank() == 2 && input_type(graph, 1) == Type{DType::Int64, {}} &&
         record->graph.outputs.size() == 1 && is_static(record->graph[record->graph.outputs[0]].type.shape);
}

std::map<std::string, std::vector<pte::Value>> adapt_to_llm_runner(Module& module) {
  Method forward = *method_named(module, "decode");
  const Graph& record = method_named(module, "cached_tokens")->graph;
  const int64_t length = product(record[record.outputs[0]].type.shape).constant();
  const Dim tokens = input_type(forward.graph, 0).shape[1];
  std::map<std::string, std::vector<pte::Value>> constants{
      {std::string(pte::kMostTokensMethod), {static_cast<int64_t>(std::min<double>(tokens.bounds().max, length))}},
      {std::string(pte::kCacheLengthMethod), {length}},
      {"use_kv_cache", {true}},
      {"enable_dynamic_shape", {!tokens.is_constant()}}};
  if (std::vector<pte::Value> ends = end_tokens(module); !ends.empty())
    constants.emplace(pte::kEndTokensMethod, std::move(ends));
  forward.name = "forward";
  forward.graph = with_position_row(std::move(forward.graph));
  std::erase_if(module.methods, [](const Method& method) {
    return method.name == "decode" || method.name == "decode_step" || method.name == "cached_tokens";
  });
  for (Method& method : module.methods) {
    require<InputError>(!constants.contains(method.name) && method.name != "forward_without_cache",
                        "A language model's method for ExecuTorch cannot be called '{}'.", method.name);
    if (method.name == "forward") method.name = "forward_without_cache";
  }
  module.methods.insert(module.methods.begin(), std::move(forward));
  return constants;
}

}  // namespace kiln::executorch
