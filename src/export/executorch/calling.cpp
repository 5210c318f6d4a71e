#include "export/executorch/calling.h"

#include "formats/json.h"

namespace kiln::executorch {
namespace {

Json container(const std::string& type, const Json& keys, const Json& children) {
  return {{"type", type}, {"context", write_json(keys)}, {"children_spec", children}};
}

pte::Value fixed_value(const Json& tree) {
  if (tree.contains("real")) return real_from_json(tree.at("real"));
  const Json& value = tree.at("value");
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_string()) return value.get<std::string>();
  return value.is_null() ? pte::Value() : pte::Value(value.get<int64_t>());
}

// Whoever reads the file may lack the model's own classes, so each becomes a plain container.
Json flatten(const Json& tree, std::vector<Leaf>& leaves) {
  if (tree.contains("items")) {
    Json children = Json::array();
    for (const Json& item : items_of(tree.at("items"))) children.push_back(flatten(item, leaves));
    if (tree.contains("keys")) return container("builtins.dict", tree.at("keys"), children);
    return container(tree.at("type") == "builtins.list" ? "builtins.list" : "builtins.tuple", nullptr, children);
  }
  if (tree.contains("tensor") || tree.contains("complex")) {
    leaves.push_back({Leaf::Kind::Tensor, tree.at(tree.contains("tensor") ? "tensor" : "complex").get<int>()});
  } else if (tree.contains("number")) {
    leaves.push_back({Leaf::Kind::Number, tree.at("number").get<int>()});
  } else {
    leaves.push_back({Leaf::Kind::Fixed, 0, fixed_value(tree)});
  }
  return {{"type", nullptr}, {"context", nullptr}, {"children_spec", Json::array()}};
}

std::string versioned(const Json& spec) { return write_json(Json::array({1, spec})); }

}  // namespace

Leaves arguments_of(const Method& method) {
  Leaves result;
  Json positional = Json::array();
  Json keywords = Json::array();
  Json names = Json::array();
  const Json structure = parse_json(method.structure);
  for (const Json& argument : items_of(structure.at("arguments"))) {
    const bool is_positional = names.empty() && argument.at("position") == positional.size();
    (is_positional ? positional : keywords).push_back(flatten(argument.at("tree"), result.leaves));
    if (!is_positional) names.push_back(argument.at("name"));
  }
  result.nesting = versioned(container(
      "builtins.tuple", nullptr,
      Json::array({container("builtins.tuple", nullptr, positional), container("builtins.dict", names, keywords)})));
  return result;
}

Leaves results_of(const Method& method) {
  Leaves result;
  result.nesting = versioned(flatten(parse_json(method.structure).at("result"), result.leaves));
  return result;
}

}  // namespace kiln::executorch
