#include <unordered_map>

#include "ir/rewrite.h"
#include "passes/passes.h"

namespace kiln {
namespace {

constexpr int64_t kMaxComparedBytes = 256;

// Small constants are compared by content, large ones by address.
std::string identity_of(const Rewriting& at) {
  if (at.node.op == Op::Constant) {
    const Tensor& value = at.node.attributes.tensor("value");
    if (value.byte_size() > kMaxComparedBytes)
      return message("{}@{}", at.node.type, reinterpret_cast<uintptr_t>(value.bytes()));
    return to_text(at.node.type) + "=" + std::string(value.data<char>(), value.byte_size());
  }
  std::string identity = to_text(at.node.op);
  for (const Value& operand : at.operands) identity += " " + std::to_string(operand.id());
  return identity + ";" + to_text(at.node.attributes);
}

}  // namespace

Graph merge_duplicates(const Graph& graph) {
  std::unordered_map<std::string, Value> seen;
  return rewrite(graph, [&](const Rewriting& at) {
    const auto [entry, is_new] = seen.try_emplace(identity_of(at));
    if (is_new) entry->second = at.copy();
    return entry->second;
  });
}

}  // namespace kiln
