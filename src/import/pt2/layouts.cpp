// A graph has values and no layouts. PyTorch's results depend on a layout in two ways: the model reads strides or
// storage, or it writes to one side of a `reshape` or `contiguous`, which may or may not have copied, and then reads
// the other.
#include "import/pt2/layouts.h"

#include <algorithm>

#include "import/nodes.h"
#include "import/schema.h"

namespace kiln {
namespace {

using Inputs = std::set<size_t>;

// Tensors that share memory whatever the layout.
struct Storage {
  /// The inputs whose layouts this one's may follow.
  Inputs follows;
  /// The storage that this is a view of under some layouts and a copy of under others.
  std::optional<size_t> parent;
  /// The inputs whose layouts decide whether some write has reached it.
  Inputs doubts;
};

using Names = std::map<std::string, size_t>;

std::string_view base_name(std::string_view name) { return name.substr(0, name.rfind('.')); }

bool is_any_of(std::string_view name, std::initializer_list<std::string_view> known) {
  return std::ranges::count(known, base_name(name)) > 0;
}

bool has_argument(const Json& node, std::string_view name) {
  return std::ranges::any_of(items_of(node.at("inputs")), [&](const Json& input) {
    return input.at("name") == name && tag_of(input.at("arg")) != "as_none";
  });
}

bool is_in_place(std::string_view name) {
  return base_name(name).ends_with("__") ? name.starts_with("aten.__i") : base_name(name).ends_with('_');
}

bool may_copy(std::string_view name, const Json& node) {
  return is_any_of(name, {"aten.contiguous", "aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel"}) ||
         (base_name(name) == "aten.to" && has_argument(node, "memory_format"));
}

class LayoutAnalysis {
 public:
  Inputs run(const Json& graph, const std::vector<const Json*>& inputs) {
    Names names;
    for (const Json* input : tensor_arguments(graph)) {
      const auto same = std::ranges::find_if(inputs, [&](const Json* own) { return own != nullptr && *own == *input; });
      names[input->at("name")] =
          add({same == inputs.end() ? Inputs() : Inputs{static_cast<size_t>(same - inputs.begin())}});
    }
    const size_t outliving = storages_.size();
    for (size_t storage : walk(graph, names)) read(storage);
    for (size_t storage = 0; storage < outliving; ++storage) read(storage);
    return required_;
  }

 private:
  size_t add(Storage storage) {
    storages_.push_back(std::move(storage));
    return storages_.size() - 1;
  }

  size_t root_of(size_t storage) const {
    while (storages_[storage].parent) storage = *storages_[storage].parent;
    return storage;
  }

  void require_layouts(const Inputs& inputs) { required_.insert(inputs.begin(), inputs.end()); }
  void read(size_t storage) { require_layouts(storages_[storage].doubts); }

  void write(size_t written) {
    const size_t root = root_of(written);
    for (size_t other = root; other < storages_.size(); ++other) {
      if (other != written && root_of(other) == root)
        storages_[other].doubts.insert(storages_[root].follows.begin(), storages_[root].follows.end());
    }
  }

  static std::vector<size_t> storages_of(const std::vector<const Json*>& tensors, const Names& names) {
    std::vector<size_t> storages;
    for (const Json* tensor : tensors) {
      const auto found = tensor == nullptr ? names.end() : names.find(tensor->at("name"));
      if (found != names.end()) storages.push_back(found->second);
    }
    return storages;
  }

  // Returns the storages of the graph's tensor results.
  std::vector<size_t> walk(const Json& graph, Names& names) {
    for (const Json& node : items_of(graph.at("nodes"))) {
      std::vector<const Json*> results = tensor_results(node);
      std::erase(results, nullptr);
      const std::vector<size_t> storages = step(node, storages_of(tensor_arguments(node), names), results.size());
      for (size_t i = 0; i < results.size(); ++i) names[results[i]->at("name")] = storages[i];
    }
    return storages_of(tensor_results(graph), names);
  }

  // A graph's inputs are the last of its node's arguments.
  std::vector<size_t> walk_subgraphs(const Json& node, const std::vector<size_t>& arguments) {
    std::vector<size_t> results;
    for (const Json& input : items_of(node.at("inputs"))) {
      if (tag_of(input.at("arg")) != "as_graph") continue;
      const Json& graph = content_of(input.at("arg")).at("graph");
      const std::vector<const Json*> parameters = tensor_arguments(graph);
      Names names;
      for (size_t i = 1; i <= std::min(parameters.size(), arguments.size()); ++i)
        names[parameters[parameters.size() - i]->at("name")] = arguments[arguments.size() - i];
      results = walk(graph, names);
    }
    return results;
  }

  std::vector<size_t> step(const Json& node, const std::vector<size_t>& arguments, size_t count) {
    const std::string_view name = operator_name(node.at("target").get_ref<const std::string&>());
    const FoundRule found = find_rule(name);
    Inputs follows;
    for (size_t argument : arguments) {
      if (!name.starts_with("aten.sym_")) read(argument);
      follows.insert(storages_[argument].follows.begin(), storages_[argument].follows.end());
    }
    const bool reads_strides = base_name(name) == "aten._assert_tensor_metadata" && has_argument(node, "stride");
    if (reads_strides || found.aliasing == Aliasing::OfStorage || base_name(name) == "aten.as_strided_scatter")
      require_layouts(follows);
    if (const std::vector<size_t> inner = walk_subgraphs(node, arguments);
        name.starts_with("higher_order.wrap_with") && inner.size() == count)
      return inner;
    if (!arguments.empty()) {
      if (may_copy(name, node)) return std::vector(count, add({follows, arguments[0]}));
      if (found.aliasing != Aliasing::None) return std::vector(count, arguments[0]);
      if (const bool has_out = has_argument(node, "out"); has_out || is_in_place(name)) {
        const size_t written = has_out ? arguments.back() : arguments[0];
        write(written);
        return std::vector(count, written);
      }
    }
    // A product is always contiguous.
    if (is_any_of(name, {"aten.linear", "aten.matmul", "aten.mm", "aten.bmm", "aten.addmm", "aten.embedding"}))
      follows.clear();
    std::vector<size_t> results(count);
    for (size_t& result : results) result = add({follows});
    return results;
  }

  std::vector<Storage> storages_;
  Inputs required_;
};

}  // namespace

Json required_layouts(const Json& graph, const std::vector<const Json*>& inputs) {
  Json layouts = Json::array();
  for (size_t index : LayoutAnalysis().run(graph, inputs)) {
    const auto [strides, order] =
        example_layout(graph.at("tensor_values").at(inputs[index]->at("name").get<std::string>()));
    layouts.push_back(order ? Json{{"order", *order}} : Json{{"strides", strides}});
    layouts.back()["tensor"] = index;
  }
  return layouts;
}

}  // namespace kiln
