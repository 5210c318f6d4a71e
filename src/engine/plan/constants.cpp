#include "engine/plan/constants.h"

namespace kiln::engine {

void strip_constants(Graph& graph, const std::function<void(NodeId, const Tensor&)>& taken) {
  constexpr int64_t kLeastElements = 64;  // a printed graph shows the elements of smaller ones
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].op != Op::Constant) continue;
    const Tensor value = graph[id].attributes.tensor("value");
    if (value.size() < kLeastElements) continue;
    if (taken) taken(id, value);
    graph.replace_constant(id, {value.dtype(), value.shape(), nullptr});
  }
}

Tensor ConstantPool::Entry::elements() const {
  if (plain.defined()) return plain;
  Tensor recovered = Tensor::empty(dtype, {size});
  recovery(recovered.bytes());
  return recovered;
}

int ConstantPool::add(const Tensor& constant) {
  const std::scoped_lock lock(mutex_);
  require(!is_sealed_, "A constant is added after planning has ended.");
  const auto [found, is_new] =
      numbers_.try_emplace({constant.bytes(), constant.dtype(), constant.size()}, static_cast<int>(entries_.size()));
  if (is_new) entries_.push_back({constant.dtype(), constant.size(), constant.reshaped({constant.size()})});
  return found->second;
}

ConstantPool::Taken ConstantPool::take_from(Graph& graph) {
  Taken taken;
  strip_constants(graph, [&](NodeId id, const Tensor& value) { taken[id] = add(value); });
  return taken;
}

void ConstantPool::restore(Graph& graph, const Taken& taken, std::map<int, Tensor>& recovered) const {
  for (const auto& [id, index] : taken) {
    if (!recovered.contains(index)) recovered[index] = get(index);
    graph.replace_constant(id, recovered[index].reshaped(evaluate(graph[id].type.shape, {})));
  }
}

void ConstantPool::seal() {
  const std::scoped_lock lock(mutex_);
  is_sealed_ = true;
  numbers_.clear();
}

int64_t ConstantPool::size_of(int index) const {
  const std::scoped_lock lock(mutex_);
  return entries_[index].size;
}

Tensor ConstantPool::get(int index) const {
  const std::scoped_lock lock(mutex_);
  return entries_[index].elements();
}

std::byte* ConstantPool::pin(int index) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[index];
  if (!entry.plain.defined()) entry.plain = entry.elements();
  entry.is_pinned = true;
  return entry.plain.bytes();
}

void ConstantPool::repack(int index, const std::function<void(const Tensor&, bool)>& pack, Recovery recovery) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[index];
  if (!entry.plain.defined()) return pack(entry.elements(), true);
  const bool goes = recovery && is_sealed_ && !entry.is_pinned;
  pack(entry.plain, goes);
  if (!goes) return;
  entry.recovery = std::move(recovery);
  entry.plain = {};
}

}  // namespace kiln::engine
