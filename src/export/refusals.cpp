#include "export/refusals.h"

#include <algorithm>

namespace kiln {

void Refusals::add(const Node& node, std::string_view reason) {
  const std::string why = message("{}: {}", *node.origin, reason);
  auto refusal = std::ranges::find(refusals_, why, &Refusal::place_and_reason);
  if (refusal == refusals_.end()) refusal = refusals_.insert(refusal, {why, {}});
  if (std::ranges::count(refusal->operators, to_text(node.op)) == 0) refusal->operators.push_back(to_text(node.op));
}

void Refusals::throw_if_any() const {
  if (refusals_.empty()) return;
  std::string lines;
  for (const auto& [why, operators] : refusals_) lines += message("\n  {} {}", join(operators, ", "), why);
  fail<UnsupportedError>("{} cannot express this model:{}", target_, lines);
}

}  // namespace kiln
