#include "passes/views.h"
#include "ir/control.h"
#include "reference/interpreter.h"

namespace kiln {

Value beneath_views(Value x) {
  while (info(x.op()).kind == OpKind::View) x = x.operand(0);
  return x;
}

Tensor contents_of(Value x) {
  std::vector<Value> views;
  for (; info(x.op()).kind == OpKind::View && symbols_of(x.node()).empty(); x = x.operand(0)) views.push_back(x);
  if (x.op() != Op::Constant) return {};
  Tensor tensor = x.attributes().tensor("value");
  for (size_t i = views.size(); i-- > 0;)
    tensor = reference::evaluate(views[i].op(), views[i].attributes(), {&tensor, 1});
  return tensor;
}

}  // namespace kiln
