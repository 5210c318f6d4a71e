#include "formats/executorch/listing.h"

#include <map>

#include "core/format.h"
#include "formats/json.h"

namespace kiln::pte {
namespace {

std::string type_of(const TensorValue& tensor) {
  return message("{}{}{}", tensor.dtype, tensor.is_dynamic ? " at most " : "", tensor.sizes);
}

std::string describe_tensor(const TensorValue& tensor, int id) {
  std::string text = message("%{}: {}", id, type_of(tensor));
  if (!tensor.name.empty()) text += message(" {:?}", tensor.name);
  if (tensor.place) return text + message(" @{}+{}", tensor.place->arena, tensor.place->offset);
  return tensor.data.defined() ? text + " constant" : text;
}

std::string describe_one(const std::vector<Value>& values, int id) {
  if (id < 0) return "None";
  const Value& value = values[id];
  if (const auto* tensor = std::get_if<TensorValue>(&value)) return describe_tensor(*tensor, id);
  if (const auto* list = std::get_if<TensorList>(&value)) return "[" + describe(values, list->ids) + "]";
  if (const auto* list = std::get_if<IntegerList>(&value)) return "[" + describe(values, list->ids) + "]";
  if (const auto* integer = std::get_if<int64_t>(&value)) return message("%{}={}", id, *integer);
  if (const auto* real = std::get_if<double>(&value)) return message("%{}={}", id, *real);
  if (const auto* truth = std::get_if<bool>(&value)) return message("%{}={}", id, *truth);
  if (const auto* text = std::get_if<std::string>(&value)) return message("{:?}", *text);
  return std::holds_alternative<std::monostate>(value) ? "None" : "[...]";
}

// With the integers that it computes in, such as "FullyConnected[int4 dynamic]".
std::string name_of(const xnn::Graph& graph, const xnn::Node& node) {
  const std::optional<xnn::Quantization>& data = graph.values[node.inputs[0]].quantization;
  const auto& weights = node.inputs.size() > 1 ? graph.values[node.inputs[1]].quantization : data;
  if (!weights || node.kind == xnn::Kind::Convert) return to_text(node.kind);
  const bool is_dynamic = data && data->scheme == xnn::Quantization::Scheme::Dynamic;
  return message("{}[int{}{}]", node.kind, weights->is_packed ? 4 : 8,
                 is_dynamic ? " dynamic" : (data ? "" : " weights"));
}

std::string nodes_of(const xnn::Graph& graph) {
  std::string text;
  const auto listed = [&](const std::vector<int>& ids) {
    std::vector<std::string> parts;
    for (const int id : ids) parts.push_back(message("${}: {}", id, graph.values[id].sizes));
    return join(parts, ", ");
  };
  for (const xnn::Node& node : graph.nodes) {
    text += message("      {}({}) -> {}\n", name_of(graph, node), listed(node.inputs), listed(node.outputs));
  }
  return text;
}

Json ports_of(const Method& method, const std::vector<int>& ids) {
  Json ports = Json::array();
  for (const int id : ids) {
    const Value& value = method.values[id];
    if (const auto* tensor = std::get_if<TensorValue>(&value)) {
      ports.push_back({{"dtype", to_text(tensor->dtype)},
                       {"shape", tensor->sizes},
                       {"dynamic", tensor->is_dynamic},
                       {"planned", tensor->place.has_value()}});
      continue;
    }
    Json fixed;
    if (const auto* integer = std::get_if<int64_t>(&value)) fixed = *integer;
    if (const auto* real = std::get_if<double>(&value)) fixed = real_to_json(*real);
    if (const auto* truth = std::get_if<bool>(&value)) fixed = *truth;
    if (const auto* text = std::get_if<std::string>(&value)) fixed = *text;
    ports.push_back({{"value", fixed}});
  }
  return ports;
}

Json summary_of(const Method& method) {
  std::map<std::string, int64_t> kernels;
  for (const Instruction& instruction : method.instructions) {
    if (instruction.action == Action::Kernel) ++kernels[method.kernels[instruction.target]];
  }
  int64_t constant_bytes = 0;
  Json state = Json::object();
  for (const Value& value : method.values) {
    const auto* tensor = std::get_if<TensorValue>(&value);
    if (tensor != nullptr && tensor->data.defined() && !tensor->place) constant_bytes += bytes_of(*tensor);
    if (tensor != nullptr && tensor->place && !tensor->name.empty()) state[tensor->name] = tensor->sizes;
  }
  Json delegates = Json::array();
  for (const Delegate& delegate : method.delegates) {
    std::map<std::string, int64_t> nodes;
    for (const xnn::Node& node : delegate.graph.nodes) ++nodes[name_of(delegate.graph, node)];
    for (const xnn::Value& value : delegate.graph.values) constant_bytes += value.constant.byte_size();
    delegates.push_back(
        {{"backend", delegate.backend}, {"operators", delegate.obstacle.empty() ? Json(nodes) : Json()}});
  }
  return {{"inputs", ports_of(method, method.inputs)},
          {"outputs", ports_of(method, method.outputs)},
          {"operators", kernels},
          {"delegates", delegates},
          {"state", state},
          {"arena_bytes", method.arena_bytes},
          {"constant_bytes", constant_bytes}};
}

}  // namespace

std::string describe(const std::vector<Value>& values, const std::vector<int>& ids) {
  std::vector<std::string> parts;
  for (const int id : ids) parts.push_back(describe_one(values, id));
  return join(parts, ", ");
}

std::string to_text(const Method& method) {
  std::string text =
      message("{}({})\n  arenas: {}\n", method.name, describe(method.values, method.inputs), method.arena_bytes);
  int index = 0;
  for (const auto& [action, target, arguments] : method.instructions) {
    std::string name = action == Action::Move ? "move" : "release";
    if (action == Action::Kernel) name = method.kernels[target];
    if (action == Action::Delegate) name = method.delegates[target].backend;
    if (action == Action::JumpUnless) name = message("jump to {} unless", target);
    text += message("  {}: {}({})\n", index++, name, describe(method.values, arguments));
    if (action == Action::Delegate) text += nodes_of(method.delegates[target].graph);
  }
  return text + message("  return {}\n", describe(method.values, method.outputs));
}

std::string summary_of(const Program& program) {
  Json methods = Json::array();
  for (const Method& method : program.methods) {
    if (method.name == kMetadataMethod) continue;  // a tokenizer takes megabytes
    methods.push_back(summary_of(method));
    methods.back()["name"] = method.name;
  }
  return write_json(methods);
}

}  // namespace kiln::pte
