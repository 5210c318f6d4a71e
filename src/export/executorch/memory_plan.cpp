#include <algorithm>

#include "core/integers.h"
#include "export/executorch/edge.h"

namespace kiln::executorch {
namespace {

// A tensor and its views, from the first instruction that names one of them to the last.
struct Block {
  int first = std::numeric_limits<int>::max();
  int last = -1;
  int64_t bytes = 0;
  int64_t offset = 0;
  std::set<Slot> tensors;
};

std::map<Slot, Block> blocks_of(const pte::Method& method, const EdgeMethod& edge) {
  std::map<Slot, Block> blocks;
  const auto note = [&](const std::vector<Slot>& slots, int time) {
    for (const Slot slot : pte::with_items(method.values, slots)) {
      const Slot owner = edge.owner_of(slot);
      if (edge.tensor(slot) == nullptr || edge.is_constant(owner) || edge.unplanned.contains(owner)) continue;
      Block& block = blocks[owner];
      block.first = std::min(block.first, time);
      block.last = std::max(block.last, time);
      block.bytes = std::max(block.bytes, round_up(pte::bytes_of(*edge.tensor(slot)), kAlignment));
      block.tensors.insert(slot);
    }
  };
  const int count = static_cast<int>(method.instructions.size());
  note(method.inputs, -1);
  for (int time = 0; time < count; ++time) note(method.instructions[time].arguments, time);
  note(method.outputs, count);
  // What a loop finds when it starts, it must find in every round.
  for (int time = 0; time < count; ++time) {
    const pte::Instruction& jump = method.instructions[time];
    if (jump.action != pte::Action::JumpUnless || jump.target > time) continue;
    for (auto& [slot, block] : blocks) {
      if (block.first < jump.target && block.last >= jump.target) block.last = std::max(block.last, time);
    }
  }
  return blocks;
}

// The largest go first, each into the lowest gap among those that live at the same time. Returns the arena's size.
int64_t place(std::vector<Block*> blocks) {
  std::ranges::stable_sort(blocks, std::greater<>(), &Block::bytes);
  std::vector<const Block*> by_offset;
  int64_t end = 0;
  for (Block* block : blocks) {
    for (const Block* other : by_offset) {
      if (other->offset >= block->offset + block->bytes) break;
      if (other->first > block->last || block->first > other->last) continue;
      block->offset = std::max(block->offset, other->offset + other->bytes);
    }
    by_offset.insert(std::ranges::upper_bound(by_offset, block->offset, {}, &Block::offset), block);
    end = std::max(end, block->offset + block->bytes);
  }
  return end;
}

void drop_unused_values(pte::Method& method) {
  std::vector<pte::Value> kept;
  std::map<int, int> numbers;
  const std::function<void(std::vector<int>&)> renumber = [&](std::vector<int>& ids) {
    for (int& id : ids) {
      if (!numbers.contains(id)) {
        pte::Value& value = method.values[id];
        if (auto* list = std::get_if<pte::IntegerList>(&value)) renumber(list->ids);
        if (auto* list = std::get_if<pte::TensorList>(&value)) renumber(list->ids);
        numbers.emplace(id, kept.size());
        kept.push_back(std::move(value));
      }
      id = numbers.at(id);
    }
  };
  // State is loaded, and can be found by name, through its own tensor, even if only its views are read.
  std::vector<int> state;
  for (int id = 0; id < std::ssize(method.values); ++id) {
    const auto* tensor = std::get_if<pte::TensorValue>(&method.values[id]);
    if (tensor != nullptr && !tensor->name.empty()) state.push_back(id);
  }
  renumber(method.inputs);
  renumber(state);
  for (pte::Instruction& instruction : method.instructions) renumber(instruction.arguments);
  renumber(method.outputs);
  method.values = std::move(kept);
}

}  // namespace

void plan_memory(pte::Method& method, const EdgeMethod& edge) {
  std::map<Slot, Block> blocks = blocks_of(method, edge);
  std::vector<Block*> unplaced;
  for (auto& [owner, block] : blocks) {
    if (!edge.tensor(owner)->place) unplaced.push_back(&block);
  }
  // XNNPACK reads a little past the end of a tensor.
  method.arena_bytes = {place(unplaced) + kAlignment};
  for (const auto& [owner, block] : blocks) {
    const pte::Place where = edge.tensor(owner)->place.value_or(pte::Place{kWorkArena, block.offset});
    for (const Slot slot : block.tensors) std::get<pte::TensorValue>(method.values[slot]).place = where;
  }
  drop_unused_values(method);
}

}  // namespace kiln::executorch
