#include <algorithm>

#include "import/rules.h"

namespace kiln::aten {

// An expanded index stays visibly so, since whole rows then move together.
Value checked_indices(const AtenCall& call, Value x, bool wraps) {
  const Value indices = with_an_axis(call.tensor("index"));
  const bool is_expanded = indices.op() == Op::Broadcast && indices.operand(0).rank() == indices.rank();
  return broadcast(check_index(is_expanded ? indices.operand(0) : indices, x.size(call.integer("dim")), wraps, "index"),
                   indices.shape());
}

Value scattered_values(const AtenCall& call, Value indices) {
  Value values = call.operand(call.has("src") ? "src" : "value", call.dtype());
  for (int axis = 0; axis < values.rank(); ++axis) values = slice(values, axis, 0, indices.size(axis));
  return broadcast(values, indices.shape());
}

Value ignoring(const AtenCall& call, std::initializer_list<std::string_view> names) {
  call.ignore(names);
  return call.self();
}

Value frequencies(Value indices, const Dim& size) {
  const Value counts = put(full(indices.graph(), {DType::Int64, {size}}, 0), indices, full_like(indices, 1), 0, true);
  return unsqueeze(take(counts, indices, 0), -1);
}

// The padding row is read like any other, but learns nothing.
Value looked_up(const AtenCall& call, Value table, Value indices) {
  Shape shape = table.shape();
  shape.insert(shape.erase(shape.begin()), indices.shape().begin(), indices.shape().end());
  const Value rows = reshape(
      table.graph().add(Op::Take, {table, flatten(indices)}, {{"axis", int64_t{0}}, {"embedding", flag(true)}}), shape);
  Value learning = rows;
  if (call.flag_or("scale_grad_by_freq", false))
    learning = rows / cast(frequencies(indices, table.size(0)), rows.dtype());
  const int64_t padding = call.integer_or("padding_idx", -1);
  if (padding >= 0) learning = where(unsqueeze(equal(indices, Dim(padding)), -1), 0, learning);
  return learning.id() == rows.id() ? rows : binary(Op::Overwrite, learning, rows);
}

namespace {

Results embedding(const AtenCall& call) {
  const Value table = call.tensor("weight");
  return looked_up(call, table, check_index(call.tensor("indices"), table.size(0), false, "embedding index"));
}

// Shortens the rows that are about to be looked up, as `max_norm` asks.
Results renormalize_rows(const AtenCall& call) {
  const Value indices = check_index(flatten(call.tensor("indices")), call.self().size(0), true, "embedding index");
  const Value rows = widened(take(call.self(), indices, 0));
  const Value lengths = absolute_power_sum(rows, call.real("norm_type"), {1});
  const double most = call.real("max_norm");
  return put(call.self(), indices, cast(where(lengths > most, rows * (most / (lengths + 1e-7)), rows), call.dtype()), 0,
             false);
}

Results index_select(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  return reshape(take(x, checked_indices(call, x), call.integer("dim")), call.result_type().shape);
}

template <bool kAccumulates>
Results index_store(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const Value indices = checked_indices(call, x);
  Shape shape = x.shape();
  shape[x.axis(call.integer("dim"))] = indices.size(0);
  Value values = broadcast(call.operand("source", x.dtype()), shape);
  if (call.has("alpha")) values = values * call.operand("alpha", x.dtype());
  return reshape(put(x, indices, values, call.integer("dim"), kAccumulates), call.self().shape());
}

// By a mask, so that a repeated index counts once in the value's gradient.
Results index_fill(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  const int axis = x.axis(call.integer("dim"));
  const Value indices = checked_indices(call, x, true);
  const Value marks = put(full(x.graph(), {DType::Float32, {x.size(axis)}}, 0), indices,
                          full(x.graph(), {DType::Float32, indices.shape()}, 1), 0, false);
  return reshape(where(spread(marks > 0, axis, x.rank()), call.operand("value", x.dtype()), x), call.self().shape());
}

Results gather_elements(const AtenCall& call) {
  call.ignore({"self", "dim"});
  if (product(call.tensor("index").shape()) == 0) return full(call.graph(), call.result_type(), 0);
  const Value x = with_an_axis(call.self());
  return reshape(gather(x, checked_indices(call, x), call.integer("dim")), call.result_type().shape);
}

template <bool kAccumulates>
Results scatter_elements(const AtenCall& call) {
  const Value x = with_an_axis(call.self());
  if (product(call.tensor("index").shape()) == 0) return ignoring(call, {"dim", "src", "value"});
  const Value indices = checked_indices(call, x);
  return reshape(scatter(x, indices, scattered_values(call, indices), call.integer("dim"), kAccumulates),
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

bool is_mask(const std::optional<Value>& index) { return index && index->dtype() <= DType::UInt8; }

// A mask stands for the positions of its true elements, on all the axes that it covers.
JoinedIndex join_indices(const AtenCall& call, const std::optional<Dim>& known_count = std::nullopt) {
  const Value x = call.self();
  Sizes indexed;
  std::optional<Value> joined;
  Dim extent = 1;
  int64_t next = 0;
  for (const std::optional<Value>& index : call.optional_tensors("indices")) {
    const Sizes axes = axis_range(next, next + (is_mask(index) ? index->rank() : 1));
    next += std::ssize(axes);
    if (!index) continue;
    Shape sizes;
    for (int64_t axis : axes) sizes.push_back(x.size(axis));
    Value checked;
    if (is_mask(index)) {
      require<UnsupportedError>(!axes.empty(), "it is indexed by a lone truth value");
      const Value mask = cast(*index, DType::Bool);
      checked = positions_of_true(broadcast(mask, sizes), known_count ? *known_count : call.count_of(mask));
    } else {
      checked = check_index(*index, sizes[0], true, "index");
    }
    joined = joined ? *joined * product(sizes) + checked : checked;
    extent = extent * product(sizes);
    indexed.insert(indexed.end(), axes.begin(), axes.end());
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
  const JoinedIndex joined = join_indices(call);
  return take(joined.source, joined.indices, joined.axis);
}

Results index_put(const AtenCall& call) {
  const Value x = call.self();
  const std::vector<std::optional<Value>> indices = call.optional_tensors("indices");
  const bool accumulates = call.flag_or("accumulate", false);
  Value values = call.operand("values", x.dtype());
  // A lone mask needs no size from the data: either all its places get one value, or the values say how many they are.
  std::optional<Dim> count;
  const auto given = [](const std::optional<Value>& index) { return index.has_value(); };
  const auto mask = std::ranges::find_if(indices, is_mask);
  if (mask != indices.end() && std::ranges::count_if(indices, given) == 1) {
    const Value truths = cast(**mask, DType::Bool);
    const int64_t before = mask - indices.begin();
    const int64_t after = x.rank() - before - truths.rank();
    require<ShapeError>(after >= 0, "its mask has too many axes");
    Shape shape = values.shape();
    shape.insert(shape.begin(), std::max<int64_t>(before + 1 + after - values.rank(), 0), 1);
    const auto place = shape.end() - after - 1;
    if (*place == 1) {
      shape.insert(shape.erase(place), truths.rank(), 1);
      Shape mask_shape = truths.shape();
      mask_shape.resize(truths.rank() + after, 1);
      values = reshape(values, shape);
      return reshape(where(reshape(truths, mask_shape), accumulates ? x + values : values, x), x.shape());
    }
    count = *place;
    require_true(equal(count_true(truths), *count),
                 "A mask does not select as many places as there are values to store");
  }
  const JoinedIndex joined = join_indices(call, count);
  const Shape shape = take(joined.source, joined.indices, joined.axis).shape();
  while (values.rank() > std::ssize(shape)) values = squeeze(values, {0});
  const Value stored = put(joined.source, joined.indices, broadcast(values, shape), joined.axis, accumulates);
  return permute(reshape(stored, joined.permuted_shape), inverse_order(joined.order));
}

Results one_hot(const AtenCall& call) {
  call.ignore({"num_classes"});
  const Dim classes = call.knows_result_shape() ? call.result_type().shape.at(call.self().rank())
                                                : measure(reduce(Op::Max, flatten(call.self()), {0}) + 1, {"classes"});
  return cast(equal(unsqueeze(check_index(call.self(), classes, false, "class"), -1), iota(call.graph(), classes)),
              call.dtype());
}

constexpr ImportRule kIndexingRules[] = {
    {"embedding", embedding},
    {"embedding_renorm", renormalize_rows},
    {"index_select", index_select},
    {"index_add", index_store<true>},
    {"index_copy", index_store<false>},
    {"index_fill.int_Scalar index_fill.int_Tensor", index_fill},
    {"gather", gather_elements},
    {"scatter.src scatter.value", scatter_elements<false>},
    {"scatter_add", scatter_elements<true>},
    {"index.Tensor _unsafe_index.Tensor", index},
    {"index_put _unsafe_index_put", index_put},
    {"one_hot", one_hot},
};

}  // namespace

Rules indexing_rules() { return kIndexingRules; }

}  // namespace kiln::aten
