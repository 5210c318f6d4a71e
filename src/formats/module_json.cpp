#include "formats/module_json.h"

#include <algorithm>

#include "formats/upgrade.h"
#include "ir/dim_parser.h"

namespace kiln {
namespace {

// The file's name and the line's number. The text of the line is its author's own, and files are passed on.
std::string place_of(const Origin& origin) { return origin.source.substr(0, origin.source.find(": ")); }

class Writer {
 public:
  explicit Writer(std::vector<Tensor>& tensors) : tensors_(tensors) {}

  Json operator()(int64_t value) const { return {{"integer", value}}; }
  Json operator()(double value) const { return {{"real", real_to_json(value)}}; }
  Json operator()(const std::string& value) const { return {{"text", value}}; }
  Json operator()(DType value) const { return {{"dtype", name_of(value)}}; }
  Json operator()(const Dim& value) const { return {{"dim", dim(value)}}; }
  Json operator()(const Sizes& values) const { return {{"integers", values}}; }
  Json operator()(const std::vector<double>& values) const { return {{"reals", each(values, real_to_json)}}; }
  Json operator()(const Shape& values) const { return {{"dims", each(values, dim)}}; }
  Json operator()(const Tensor& value) { return {{"tensor", tensor(value)}}; }

  // The results of one branch or loop share its subgraphs, so each is stored once, after those inside it.
  Json operator()(const Subgraph& value) {
    if (!subgraph_places_.contains(value.get())) {
      Json json = nodes_of(*value);
      subgraph_places_[value.get()] = subgraphs_.size();
      subgraphs_.push_back(std::move(json));
    }
    return {{"subgraph", subgraph_places_.at(value.get())}};
  }

  // Methods share their weights, so each is stored once.
  size_t tensor(const Tensor& value) {
    const auto [entry, is_new] = places_.try_emplace({value.bytes(), value.dtype(), value.shape()}, tensors_.size());
    if (is_new) tensors_.push_back(value);
    return entry->second;
  }

  Json method(const Method& method) {
    const Graph& graph = method.graph;
    subgraphs_ = Json::array();
    subgraph_places_.clear();
    Json json = nodes_of(graph);
    json.update({{"name", method.name},
                 {"input_names", method.input_names},
                 {"output_names", method.output_names},
                 {"structure", method.structure},
                 {"symbols", each(graph.symbols, symbol)},
                 {"guards", each(graph.guards, dim)},
                 {"state_writes", graph.state_writes},
                 {"input_writes", graph.input_writes},
                 {"subgraphs", subgraphs_}});
    return json;
  }

 private:
  Json nodes_of(const Graph& graph) {
    Json json = {{"outputs", graph.outputs}, {"origins", Json::array()}};
    std::map<const Origin*, size_t> origins;
    Json nodes = each(graph.nodes(), [&](const Node& node) {
      const auto [origin, is_new] = origins.try_emplace(node.origin.get(), origins.size());
      if (is_new) json["origins"].push_back({{"module", node.origin->module}, {"source", place_of(*node.origin)}});
      Json attributes = Json::object();
      for (const auto& [name, value] : node.attributes.entries()) attributes[name] = std::visit(*this, value);
      return Json{{"op", info(node.op).name},
                  {"operands", node.operands},
                  {"attributes", attributes},
                  {"origin", origin->second}};
    });
    json["nodes"] = std::move(nodes);
    return json;
  }

  static Json symbol(const Symbol& symbol) {
    return {{"name", symbol.name}, {"min", symbol.min}, {"max", symbol.max}, {"from_data", symbol.from_data}};
  }

  static Json dim(const Dim& value) { return value.is_constant() ? Json(value.constant()) : Json(to_text(value)); }

  static Json each(const auto& items, auto convert) {
    Json array = Json::array();
    for (const auto& item : items) array.push_back(convert(item));
    return array;
  }

  std::vector<Tensor>& tensors_;
  std::map<std::tuple<const std::byte*, DType, Sizes>, size_t> places_;
  Json subgraphs_;
  std::map<const Graph*, size_t> subgraph_places_;
};

const Tensor& tensor_at(const Json& index, const std::vector<Tensor>& tensors) {
  require(index.get<size_t>() < tensors.size(), "there is no tensor {}", index.get<size_t>());
  return tensors[index.get<size_t>()];
}

Dim read_dim(const Json& json, const Graph& graph) {
  return json.is_string() ? parse_dim(json.get<std::string>(), symbol_resolver(graph.symbols))
                          : Dim(json.get<int64_t>());
}

Attribute read_attribute(const Json& json, const Graph& graph, const std::vector<Tensor>& tensors) {
  require(json.is_object() && json.size() == 1, "an attribute has no kind");
  const std::string& kind = json.begin().key();
  const Json& value = json.begin().value();
  if (kind == "integer") return value.get<int64_t>();
  if (kind == "real") return real_from_json(value);
  if (kind == "text") return value.get<std::string>();
  if (kind == "dtype") return dtype_named(value.get<std::string>());
  if (kind == "dim") return read_dim(value, graph);
  if (kind == "integers") return value.get<Sizes>();
  if (kind == "tensor") return tensor_at(value, tensors);
  require(kind == "reals" || kind == "dims", "an attribute has the unknown kind '{}'", kind);
  std::vector<double> reals;
  Shape dims;
  for (const Json& item : items_of(value))
    kind == "reals" ? reals.push_back(real_from_json(item)) : dims.push_back(read_dim(item, graph));
  return kind == "reals" ? Attribute(reals) : Attribute(dims);
}

// Each with how deeply it nests.
using Subgraphs = std::vector<std::pair<Subgraph, int>>;

// A graph's nodes as the file numbers them, where one may have become several.
struct ReadNodes {
  std::vector<NodeId> ids;
  /// How deeply the graph nests.
  int depth = 0;

  NodeId at(int64_t number) const {
    require(number >= 0 && number < std::ssize(ids), "there is no node {}", number);
    return ids[number];
  }
};

ReadNodes read_nodes(const Json& json, const std::vector<Tensor>& tensors, const Subgraphs& subgraphs, Graph& graph) {
  constexpr int kMaxDepth = 32;
  ReadNodes read;
  std::vector<std::shared_ptr<const Origin>> origins;
  for (const Json& origin : items_of(json.at("origins"))) {
    origins.push_back(std::make_shared<const Origin>(Origin{origin.at("module"), origin.at("source")}));
  }
  for (const Json& node : items_of(json.at("nodes"))) {
    std::vector<Value> operands;
    for (const int64_t number : node.at("operands").get<Sizes>()) operands.emplace_back(graph, read.at(number));
    Attributes attributes;
    for (const auto& [name, value] : node.at("attributes").items()) {
      if (!value.contains("subgraph")) {
        attributes = attributes.with(name, read_attribute(value, graph, tensors));
        continue;
      }
      const auto& [subgraph, inner_depth] = subgraphs.at(value.at("subgraph").get<size_t>());
      attributes = attributes.with(name, subgraph);
      read.depth = std::max(read.depth, inner_depth + 1);
    }
    require(node.at("origin").get<size_t>() < origins.size(), "node {} has no origin", graph.size());
    graph.origin = origins[node.at("origin").get<size_t>()];
    const auto name = node.at("op").get<std::string>();
    const std::optional<Value> upgraded = upgraded_node(name, operands, attributes);
    read.ids.push_back((upgraded ? *upgraded : graph.add(op_named(name), operands, std::move(attributes))).id());
  }
  for (const int64_t number : json.at("outputs").get<Sizes>()) graph.outputs.push_back(read.at(number));
  require(read.depth <= kMaxDepth, "branches and loops nest more than {} deep", kMaxDepth);
  return read;
}

Method read_method(const Json& json, const std::vector<Tensor>& tensors) {
  Method method;
  json.at("name").get_to(method.name);
  json.at("input_names").get_to(method.input_names);
  json.at("output_names").get_to(method.output_names);
  json.at("structure").get_to(method.structure);
  Graph& graph = method.graph;
  for (const Json& item : items_of(json.at("symbols"))) {
    const Symbol symbol{item.at("name"), item.at("min"), item.at("max"), item.value("from_data", false)};
    require((symbol.min >= 0 || symbol.from_data) && symbol.min <= symbol.max, "a size has no values");
    graph.symbols.push_back(symbol);
  }
  for (const Json& guard : items_of(json.at("guards"))) graph.guards.push_back(read_dim(guard, graph));
  Subgraphs subgraphs;
  const Json listed = json.value("subgraphs", Json::array());
  for (const Json& item : items_of(listed)) {
    Graph subgraph;
    subgraph.symbols = graph.symbols;
    const int depth = read_nodes(item, tensors, subgraphs, subgraph).depth;
    require(std::ranges::count(subgraph.nodes(), Op::State, &Node::op) == 0, "a subgraph reads state");
    subgraphs.emplace_back(std::make_shared<const Graph>(std::move(subgraph)), depth);
  }
  const ReadNodes nodes = read_nodes(json, tensors, subgraphs, graph);
  json.at("state_writes").get_to(graph.state_writes);
  json.at("input_writes").get_to(graph.input_writes);
  for (auto& [name, id] : graph.state_writes) id = nodes.at(id);
  for (auto& [index, id] : graph.input_writes) id = nodes.at(id);
  return method;
}

}  // namespace

Json module_to_json(const Module& module, std::vector<Tensor>& tensors) {
  Writer writer(tensors);
  Json json = {{"metadata", module.metadata}, {"methods", Json::array()}, {"state", Json::object()}};
  for (const Method& method : module.methods) json["methods"].push_back(writer.method(method));
  for (const auto& [name, entry] : module.state) {
    json["state"][name] = {{"tensor", writer.tensor(entry.value)},
                           {"keys", entry.keys},
                           {"is_parameter", entry.is_parameter},
                           {"requires_grad", entry.requires_grad}};
  }
  return json;
}

Module module_from_json(const Json& json, const std::vector<Tensor>& tensors) {
  Module module;
  json.at("metadata").get_to(module.metadata);
  for (const Json& method : items_of(json.at("methods"))) module.methods.push_back(read_method(method, tensors));
  for (const auto& [name, entry] : json.at("state").items()) {
    module.state[name] = {tensor_at(entry.at("tensor"), tensors), entry.at("keys").get<std::vector<std::string>>(),
                          entry.at("is_parameter"), entry.at("requires_grad")};
  }
  return module;
}

}  // namespace kiln
