#include "generate/cells.h"

#include <algorithm>
#include <set>

namespace kiln::generation {

bool assign_cells(std::span<History* const> histories, int64_t cells) {
  std::vector<uint8_t> is_taken(cells);
  int64_t needed = 0;
  for (const History* history : histories) {
    for (const int64_t cell : history->cells) is_taken[cell] = 1;
    needed += std::ssize(history->tokens) - std::ssize(history->cells);
  }
  const int64_t spare = std::ranges::count(is_taken, 0) - needed;
  if (spare < 0) return false;
  int64_t next_start = 0;
  for (History* history : histories) {
    int64_t cell = history->cells.empty() ? next_start % cells : history->cells.back();
    next_start += std::ssize(history->tokens) + std::min(history->expected_growth, spare / std::ssize(histories));
    while (history->cells.size() < history->tokens.size()) {
      while (is_taken[cell] != 0) cell = (cell + 1) % cells;
      is_taken[cell] = 1;
      history->cells.push_back(cell);
    }
  }
  return true;
}

Sizes assign_slots(std::span<History* const> histories) {
  Sizes slots(histories.size(), -1);
  std::set<int64_t> taken;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!histories[i]->cells.empty() && taken.insert(histories[i]->slot).second) slots[i] = histories[i]->slot;
  }
  int64_t next = 0;
  for (int64_t& slot : slots) {
    if (slot >= 0) continue;
    while (taken.contains(next)) ++next;
    slot = next++;
  }
  return slots;
}

}  // namespace kiln::generation
