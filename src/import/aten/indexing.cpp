#include <algorithm>

#include "import/rules.h"

namespace kiln::aten {
namespace {

Value with_an_axis(Value x) { return x.rank() == 0 ? flatten(x) : x; }

Value checked_indices(const AtenCall& call, Value x, bool wraps = false) {
  return check_index(with_an_axis(call.tensor("index")), x.size(call.integer("dim")), wraps, "index");
}

Results embedding(const AtenCall& call) {
  require<UnsupportedError>(!call.flag_or("scale_grad_by_freq", false), "scale_grad_by_freq is not supported");
  const Value table = call.tensor("weight");
  const Value indices = check_index(call.tensor("indices"), table.size(0), false, "embedding index");
  const Value rows = take(table, indices, 0);
  const int64_t padding = call.integer_or("padding_idx", -1);
  if (padding < 0) return rows;
  // The padding row is read like any other, but learns nothing.
  return binary(Op::Overwrite, where(unsqueeze(equal(indices, Dim(padding)), -1), 0, rows), rows);
}

Results index_select(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  return reshape(take(x, checked_indices(call, x), call.integer("dim")), call.result_type().shape);
}

template <bool kAccumulates>
Results index_store(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const Value indices = checked_indices(call, x, call.has("value"));
  Shape shape = x.shape();
  shape[x.axis(call.integer("dim"))] = indices.size(0);
  Value values = broadcast(call.operand(call.has("value") ? "value" : "source", x.dtype()), shape);
  if (call.has("alpha")) values = values * call.operand("alpha", x.dtype());
  return reshape(put(x, indices, values, call.integer("dim"), kAccumulates), call.self().shape());
}

Results gather_elements(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  return reshape(gather(x, checked_indices(call, x), call.integer("dim")), call.result_type().shape);
}

template <bool kAccumulates>
Results scatter_elements(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const Value indices = checked_indices(call, x);
  Value values = call.operand(call.has("src") ? "src" : "value", x.dtype());
  for (int axis = 0; axis < values.rank(); ++axis) values = slice(values, axis, 0, indices.size(axis));
  return reshape(scatter(x, indices, broadcast(values, indices.shape()), call.integer("dim"), kAccumulates),
                 call.self().shape());
}

// Advanced indexing as one lookup: the indexed axes are brought together and joined, and their indices with them.
struct JoinedIndex {
  Sizes order;
  Shape permuted_shape;
  Value source;
  Value indices;
  int axis;
};

JoinedIndex join_indices(Value x, const std::vector<std::optional<Value>>& indices) {
  Sizes indexed;
  std::optional<Value> joined;
  Dim extent = 1;
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    const std::optional<Value>& index = indices[axis];
    if (!index) continue;
    require<UnsupportedError>(index->dtype() > DType::UInt8,
                              "indexing by a mask gives a shape that depends on the data, "
                              "which is not supported; use torch.where");
    const Value checked = check_index(*index, x.size(axis), true, "index");
    joined = joined ? *joined * x.size(axis) + checked : checked;
    extent = extent * x.size(axis);
    indexed.push_back(axis);
  }
  if (!joined) fail<UnsupportedError>("it has no index");
  // As in NumPy, indexed axes that are not neighbours move to the front.
  const int axis = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? static_cast<int>(indexed.front()) : 0;
  Sizes order = axis_range(0, x.rank());
  std::erase_if(order, [&](int64_t other) { return std::ranges::count(indexed, other) > 0; });
  order.insert(order.begin() + axis, indexed.begin(), indexed.end());
  const Value permuted = permute(x, order);
  Shape shape = permuted.shape();
  shape.insert(shape.erase(shape.begin() + axis, shape.begin() + axis + std::ssize(indexed)), extent);
  return {order, permuted.shape(), reshape(permuted, shape), *joined, axis};
}

Results index(const AtenCall& call) {
  const JoinedIndex joined = join_indices(call.self(), call.optional_tensors("indices"));
  return take(joined.source, joined.indices, joined.axis);
}

Results index_put(const AtenCall& call) {
  const Value x = call.self();
  const std::vector<std::optional<Value>> indices = call.optional_tensors("indices");
  const bool accumulates = call.flag_or("accumulate", false);
  Value values = call.operand("values", x.dtype());
  const std::optional<Value> mask = indices.size() == 1 ? indices[0] : std::nullopt;
  if (mask && mask->dtype() == DType::Bool && product(values.shape()) == 1) {
    Shape shape = mask->shape();
    shape.resize(x.rank(), 1);
    return where(reshape(*mask, shape), accumulates ? x + reshape(values, {}) : reshape(values, {}), x);
  }
  const JoinedIndex joined = join_indices(x, indices);
  const Shape shape = take(joined.source, joined.indices, joined.axis).shape();
  while (values.rank() > std::ssize(shape)) values = squeeze(values, {0});
  const Value stored = put(joined.source, joined.indices, broadcast(values, shape), joined.axis, accumulates);
  return permute(reshape(stored, joined.permuted_shape), inverse_order(joined.order));
}

Results one_hot(const AtenCall& call) {
  call.ignore({"num_classes"});
  const Dim classes = call.result_type().shape.at(call.self().rank());
  return cast(equal(unsqueeze(check_index(call.self(), classes, false, "class"), -1), iota(call.graph(), classes)),
              call.dtype());
}

constexpr ImportRule kRules[] = {
    {"embedding", embedding},
    {"index_select", index_select},
    {"index_add", index_store<true>},
    {"index_copy index_fill.int_Scalar index_fill.int_Tensor", index_store<false>},
    {"gather", gather_elements},
    {"scatter.src scatter.value", scatter_elements<false>},
    {"scatter_add", scatter_elements<true>},
    {"index.Tensor _unsafe_index.Tensor", index},
    {"index_put", index_put},
    {"one_hot", one_hot},
};

}  // namespace

Rules indexing_rules() { return kRules; }

}  // namespace kiln::aten
