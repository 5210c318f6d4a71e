#include <algorithm>
#include <set>

#include "core/elements.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/quantize.h"

namespace kiln {
namespace {

// It has float32's range, so no key can overflow.
constexpr Format kCacheFormat = Format::BFloat16;

// Takes from `caches` the state that this graph uses in any other way than to add to it and attend over it.
void keep_caches(const Graph& graph, std::set<std::string>& caches) {
  // For the nodes that hold a candidate's elements.
  std::vector<const std::string*> source(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::State) source[id] = &node.attributes.text("name");
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const std::string* name = source[node.operands[i]];
      if (name == nullptr) continue;
      const bool is_state = graph[node.operands[i]].op == Op::State;
      const bool adds = is_state && i == 0 && node.op == Op::Put && !node.attributes.flag("accumulate") &&
                        graph.state_writes.contains(*name) && graph.state_writes.at(*name) == id;
      if (adds || (!is_state && info(node.op).kind == OpKind::View)) {
        source[id] = name;
      } else if (is_state || node.op != Op::Attention || (i != 1 && i != 2)) {
        caches.erase(*name);
      }
    }
  }
  std::vector<NodeId> results = graph.outputs;
  for (const auto& [index, id] : graph.input_writes) results.push_back(id);
  for (const auto& [name, id] : graph.state_writes) {
    if (graph[id].op == Op::Put && source[id] != nullptr && *source[id] == name) continue;
    caches.erase(name);
    results.push_back(id);
  }
  for (NodeId id : results) {
    if (source[id] != nullptr) caches.erase(*source[id]);
  }
}

Graph with_narrow_caches(const Graph& graph, const std::set<std::string>& caches) {
  const DType dtype = info(kCacheFormat).dtype;
  const auto is_cache = [&](const Node& node) {
    return node.op == Op::State && caches.contains(node.attributes.text("name"));
  };
  Graph result = rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    if (is_cache(at.node)) return at.graph.read_state(at.node.attributes.text("name"), {dtype, at.node.type.shape});
    if (at.node.op != Op::Put || !is_cache(graph[at.node.operands[0]])) return std::nullopt;
    return dequantize(
        at.graph.add(Op::Put, {at.operands[0], at.operands[1], convert(at.operands[2], dtype)}, at.node.attributes),
        kCacheFormat);
  });
  for (auto& [name, id] : result.state_writes) id = caches.contains(name) ? result[id].operands[0] : id;
  return remove_dead_nodes(result);
}

Graph with_wide_caches(const Graph& graph, const std::set<std::string>& caches) {
  std::vector<bool> is_wide(graph.size());
  Graph result = rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    const Node& node = at.node;
    if (node.op == Op::State && caches.contains(node.attributes.text("name"))) {
      is_wide[at.id] = true;
      return at.graph.read_state(node.attributes.text("name"), {DType::Float32, node.type.shape});
    }
    if (std::ranges::none_of(node.operands, [&](NodeId id) -> bool { return is_wide[id]; })) return std::nullopt;
    if (node.op == Op::Dequantize && node.operands.size() == 1) return at.operands[0];
    if (node.op == Op::Put && is_wide[node.operands[0]]) {
      is_wide[at.id] = true;
      const Value added = at.operands[2].op() == Op::Cast ? at.operands[2].operand(0) : at.operands[2];
      return at.graph.add(Op::Put, {at.operands[0], at.operands[1], cast(added, DType::Float32)}, node.attributes);
    }
    std::vector<Value> operands;
    for (size_t i = 0; i < at.operands.size(); ++i)
      operands.push_back(cast(at.operands[i], graph[node.operands[i]].type.dtype));
    return at.graph.add(node.op, operands, node.attributes);
  });
  for (auto& [name, id] : result.state_writes) {
    if (caches.contains(name)) id = cast({result, id}, DType::Float32).id();
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i)
    result.outputs[i] = cast({result, result.outputs[i]}, graph[graph.outputs[i]].type.dtype).id();
  return remove_dead_nodes(result);
}

}  // namespace

void narrow_caches(Module& module) {
  std::set<std::string> caches;
  for (const auto& [name, entry] : module.state) {
    if (entry.value.dtype() == DType::Float32) caches.insert(name);
  }
  std::set<std::string> attended;
  for (const Method& method : module.methods) {
    keep_caches(method.graph, caches);
    if (std::ranges::count(method.graph.nodes(), Op::Attention, &Node::op) == 0) continue;
    for (const auto& [name, id] : method.graph.state_writes) attended.insert(name);
  }
  std::erase_if(caches, [&](const std::string& name) { return !attended.contains(name); });
  if (caches.empty()) return;
  for (Method& method : module.methods) method.graph = with_narrow_caches(method.graph, caches);
  for (const std::string& name : caches) {
    Tensor& value = module.state.at(name).value;
    const bool is_plain = is_uniform(value);
    const Tensor narrow = Tensor::empty(info(kCacheFormat).dtype, is_plain ? Sizes() : value.shape());
    encode(kCacheFormat, value.data<float>(), narrow.size(), narrow.bytes(), 0);
    value = is_plain ? filled(narrow.dtype(), value.shape(), narrow.bytes()) : narrow;
  }
}

void widen_caches(Module& module) {
  std::set<std::string> caches;
  // Null if the node is no such read.
  const auto cache_read_by = [](const Graph& graph, const Node& node) -> const std::string* {
    if (node.op != Op::Dequantize || graph[node.operands[0]].op != Op::Put) return nullptr;
    const Node& state = graph[graph[node.operands[0]].operands[0]];
    return state.op == Op::State && state.type.dtype == info(kCacheFormat).dtype ? &state.attributes.text("name")
                                                                                 : nullptr;
  };
  for (const Method& method : module.methods) {
    for (const Node& node : method.graph.nodes()) {
      if (const std::string* name = cache_read_by(method.graph, node)) caches.insert(*name);
    }
  }
  if (caches.empty()) return;
  for (Method& method : module.methods) method.graph = with_wide_caches(method.graph, caches);
  for (const std::string& name : caches) {
    Tensor& value = module.state.at(name).value;
    value = tensor_of(DType::Float32, value.shape(), elements_of<float>(value));
  }
}

}  // namespace kiln
