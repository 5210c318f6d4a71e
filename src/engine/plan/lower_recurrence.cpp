#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {

bool lower_recurrence(Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph();
  const Node& node = graph[id];
  if (node.op != Op::Recurrence && node.op != Op::RecurrenceGrad) return false;
  const OperatorStep step{node.op, node.attributes};
  if (!lowering.support().has_kernel(step, node.type.dtype)) return false;
  std::vector<View> reads;
  for (NodeId operand : node.operands) {
    const int rank = graph[operand].type.rank();
    const bool is_weights = rank == 2;
    reads.push_back(is_weights ? lowering.view(operand) : lowering.dense(operand, row_major(rank)));
  }
  lowering.emit(id, reads, {lowering.allocate(node.type, row_major(node.type.rank()))}, step);
  return true;
}

}  // namespace kiln::engine
