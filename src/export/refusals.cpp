#include "export/refusals.h"

#include <algorithm>

namespace kiln {

void Refusals::add(const Node& node, std::string_view reason) {
  std::string line = message("{} {}: {}", node.op, *node.origin, reason);
  if (std::ranges::find(lines_, line) == lines_.end()) lines_.push_back(std::move(line));
}

void Refusals::throw_if_any() const {
  if (lines_.empty()) return;
  fail<UnsupportedError>("{} cannot express this model:\n  {}", target_, join(lines_, "\n  "));
}

}  // namespace kiln
