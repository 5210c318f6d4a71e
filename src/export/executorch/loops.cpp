#include "export/common/channels_last.h"
#include "export/executorch/translator.h"

namespace kiln::executorch {

void Translator::label(int label) { add_step({.kind = Step::Kind::Label, .label = label, .is_fence = true}); }

void Translator::jump_unless(Slot condition, int label) {
  add_step({.kind = Step::Kind::JumpUnless, .arguments = {condition}, .label = label, .is_fence = true});
}

std::vector<Slot> Translator::emit_loop(Value x) {
  const auto subgraph = [&](std::string_view name) {
    const Graph& graph = *x.attributes().subgraph(name);
    return lowering_.delegates ? exporting::sink_permutations(graph) : graph;
  };
  const auto carried = static_cast<size_t>(x.attributes().integer("carried"));
  std::vector<Slot> operands = operand_slots(x);
  for (size_t i = 0; i < carried; ++i) operands[i] = copy_of(operands[i]);
  const int start = labels_++;
  const int end = labels_++;
  const auto views_outside = views_;  // those made inside may have sizes that only a round works out
  label(start);
  jump_unless(emit_subgraph(subgraph("test"), operands)[0], end);
  const std::vector<Slot> outputs = emit_subgraph(subgraph("body"), operands);
  std::vector<std::pair<Slot, Slot>> stores;
  for (size_t i = 0; i < carried; ++i) stores.emplace_back(operands[i], outputs[i]);
  overwrite_all(stores);
  jump_unless(add(false), start);
  label(end);
  views_ = views_outside;
  operands.resize(carried);
  return operands;
}

}  // namespace kiln::executorch
