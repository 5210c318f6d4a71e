#include "import/aliasing.h"

#include "ir/builder.h"

namespace kiln {
namespace {

bool is_view_step(Op op) { return info(op).kind == OpKind::View || op == Op::Detach || op == Op::Take; }

// What the view's operand holds once the view holds `contents`.
Value carried_back(Value view, Value contents) {
  const Value parent = view.operand(0);
  const Attributes& attributes = view.attributes();
  switch (view.op()) {
    case Op::Permute: return permute(contents, inverse_order(attributes.integers("order")));
    case Op::Slice:
      return update_slice(parent, contents, attributes.integer("axis"), attributes.dim("start"),
                          attributes.integer("step"));
    case Op::Take: return put(parent, view.operand(1), contents, attributes.integer("axis"), false);
    default:
      require<UnsupportedError>(view.op() != Op::Broadcast || product(view.shape()) == product(parent.shape()),
                                "it writes to an expanded tensor");
      return reshape(contents, parent.shape());
  }
}

}  // namespace

Value TensorRef::read() {
  if (base_.id() == storage_->contents.id()) return value_;
  std::vector<Value> chain;
  for (Value step = value_; step.id() != base_.id(); step = step.operand(0)) chain.push_back(step);
  value_ = base_ = storage_->contents;
  for (size_t i = chain.size(); i-- > 0;) {
    std::vector<Value> operands{value_};
    if (chain[i].op() == Op::Take) operands.push_back(chain[i].operand(1));
    value_ = value_.graph().add(chain[i].op(), operands, chain[i].attributes());
  }
  return value_;
}

void TensorRef::write(Value value, bool tracks_gradient) {
  require<UnsupportedError>(!storage_->sealed,
                            "it writes to a tensor that is also seen as another dtype; clone one first");
  Value step = read();
  value = broadcast(cast(value, step.dtype()), step.shape());
  for (; step.id() != base_.id(); step = step.operand(0)) {
    tracks_gradient = tracks_gradient && step.op() != Op::Detach;
    value = carried_back(step, value);
  }
  storage_->contents = tracks_gradient || !is_floating(value.dtype()) ? value : binary(Op::Overwrite, base_, value);
}

bool TensorRef::leads_to(Value value) const {
  while (value.id() > value_.id() && is_view_step(value.op())) value = value.operand(0);
  return value.id() == value_.id();
}

TensorRef TensorRef::view(Value value) const {
  TensorRef result = *this;
  result.value_ = value;
  return result;
}

}  // namespace kiln
