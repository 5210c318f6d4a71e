#include "import/structure.h"

#include <algorithm>

#include "core/format.h"

namespace kiln {
namespace {

const Json& call_signature(const Json& graph_module) {
  return graph_module.at("module_call_graph").at(0).at("signature");
}

Json spec_of(const Json& graph_module, const char* name) {
  return parse_json(call_signature(graph_module).at(name).get<std::string>()).at(1);
}

// The names of a container's children, or null when they go by position.
Json keys_of(const Json& spec, const Json& graph_module) {
  const Json& context = spec.at("context");
  const size_t count = spec.at("children_spec").size();
  Json keys;
  if (spec.at("type") == "collections.namedtuple") {
    keys = graph_module.at("treespec_namedtuple_fields").at(context.get<std::string>()).at("field_names");
  } else if (context.is_object()) {
    keys = context.value("dict_context", Json());
  } else if (context.is_string() && context.get_ref<const std::string&>().starts_with('[')) {
    keys = parse_json(context.get<std::string>());
    if (!keys.empty() && keys[0].is_array()) keys = Json(keys[0]);  // a dataclass: its fields, then those that are None
  }
  return keys.is_array() && keys.size() == count ? keys : Json();
}

Json read_tree(const Json& spec, const Json& graph_module, const LeafPath& path, const LeafReader& leaf) {
  if (spec.at("type").is_null()) return leaf(path);
  const bool is_named_tuple = spec.at("type") == "collections.namedtuple";
  const Json keys = keys_of(spec, graph_module);
  Json tree = {{"type", is_named_tuple ? spec.at("context") : spec.at("type")}, {"items", Json::array()}};
  if (!keys.is_null()) tree["keys"] = keys;
  for (const Json& child : items_of(spec.at("children_spec"))) {
    const Json key = keys.is_null() ? Json(tree["items"].size()) : keys[tree["items"].size()];
    const std::string label = key.is_string() ? key.get<std::string>() : key.dump();
    const bool is_mapping = spec.at("type") == "builtins.dict" ||
                            spec.at("type").get<std::string>().ends_with("Dict") ||
                            spec.at("type") == "collections.defaultdict";
    std::string step = "[" + label + "]";
    if (key.is_string()) step = is_mapping ? "['" + label + "']" : "." + label;
    tree["items"].push_back(
        read_tree(child, graph_module, {path.name + (path.name.empty() ? "" : ".") + label, path.source + step}, leaf));
  }
  return tree;
}

}  // namespace

Json read_argument_structure(const Json& graph_module, const std::vector<std::string>& positional_parameters,
                             const LeafReader& leaf) {
  const Json spec = spec_of(graph_module, "in_spec");
  const Json& positional = spec.at("children_spec").at(0).at("children_spec");
  const Json& keywords = spec.at("children_spec").at(1);
  const Json names = call_signature(graph_module).value("forward_arg_names", Json());
  Json arguments = Json::array();
  const auto add = [&](const Json& tree, const std::string& name, const std::string& source, const Json& position) {
    arguments.push_back(
        {{"name", name}, {"position", position}, {"tree", read_tree(tree, graph_module, {name, source}, leaf)}});
  };
  for (size_t i = 0; i < positional.size(); ++i) {
    const std::string name = i < names.size() ? names.at(i).get<std::string>() : message("arg{}", i);
    add(positional.at(i), name, "L['" + name + "']", i);
  }
  const Json keys = keys_of(keywords, graph_module);
  for (size_t i = 0; i < keywords.at("children_spec").size(); ++i) {
    const auto name = keys.at(i).get<std::string>();
    const auto place = std::ranges::find(positional_parameters, name);
    add(keywords.at("children_spec").at(i), name, "L['" + name + "']",
        place == positional_parameters.end() ? Json() : Json(place - positional_parameters.begin()));
  }
  return arguments;
}

Json read_result_structure(const Json& graph_module, const LeafReader& leaf) {
  return read_tree(spec_of(graph_module, "out_spec"), graph_module, {}, leaf);
}

}  // namespace kiln
